from IPython.core.magic import line_magic, magics_class

from nbgpu.magics.base import Magic
from nbgpu.magics.parser import Parser, split

PARSER = Parser("%gpumem", usage="%gpumem --once [LABEL]", description="Show memory.", examples="")
PARSER.add_argument("--once", nargs="*", metavar="LABEL")
PARSER.add_result_options()


@magics_class
class GpuMemMagic(Magic):
    parser = PARSER

    @line_magic
    def gpumem(self, line: str) -> object:
        from nbgpu.memory import memory_usage

        options = self.parse(split(line))
        return self.deliver(memory_usage(label=" ".join(options.once or ()) or None), options)
