"""Real kernels and scripts for the tests to drive, on a stand-in machine or on the CPU."""

import ast
import re
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass, field

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

TIMEOUT_S = 180
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_WARNING = re.compile(r"^.+:\d+: (?!NbgpuWarning)\w*Warning: .*", re.MULTILINE)


@dataclass
class Reply:
    """What one cell gave back."""

    ok: bool = True
    stdout: str = ""
    stderr: str = ""
    error_name: str | None = None
    traceback: str = ""
    displays: list = field(default_factory=list)  # MIME bundles, the cell's value included
    results: list = field(default_factory=list)  # text of the cell's value alone
    messages: list = field(default_factory=list)  # everything on IOPub

    @property
    def text(self):
        shown = [bundle.get("text/plain", "") for bundle in self.displays]
        return "\n".join(filter(None, [self.stdout, *shown]))

    @property
    def html(self):
        return "\n".join(bundle.get("text/html", "") for bundle in self.displays)

    def _take(self, message):
        kind, content = message["msg_type"], message["content"]
        self.messages.append(message)
        if kind == "stream":
            setattr(self, content["name"], getattr(self, content["name"]) + content["text"])
        elif kind in ("display_data", "update_display_data", "execute_result"):
            self.displays.append(content["data"])
            if kind == "execute_result":
                self.results.append(content["data"]["text/plain"])
        elif kind == "error":
            self.error_name = content["ename"]
            self.traceback = _COLOUR.sub("", "\n".join(content["traceback"]))


class Kernel:
    """A fresh ipykernel of this interpreter."""

    def __init__(self, env, cwd):
        self.folder = cwd
        # Not TCP, where kernels that start at once can be given the same free port.
        self._sockets = tempfile.TemporaryDirectory()
        self.manager = KernelManager(transport="ipc", ip=f"{self._sockets.name}/kernel")
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=argv, language="python")
        self.manager.start_kernel(env=env, cwd=cwd, stderr=subprocess.DEVNULL)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(TIMEOUT_S)
        self.pid = self.manager.provisioner.process.pid
        self._with_magics = set()
        # Python would hide a DeprecationWarning that points at nbgpu's code.
        self.value("__import__('warnings').filterwarnings('always', module='nbgpu')")

    def start(self, cell):
        """Begin a cell, for `finish` to collect."""
        request = self.client.execute(textwrap.dedent(cell).lstrip("\n"), stop_on_error=False)
        if re.search("%gpu|load_ext nbgpu", cell):
            self._with_magics.add(request)
        return request

    def _reply_to(self, request):
        while True:
            message = self.client.get_shell_msg(timeout=TIMEOUT_S)
            if message["parent_header"].get("msg_id") == request:
                return message["content"]

    def finish(self, request):
        reply = Reply()
        while True:
            message = self.client.get_iopub_msg(timeout=TIMEOUT_S)
            if message["parent_header"].get("msg_id") == request:
                reply._take(message)
                if message["content"].get("execution_state") == "idle":
                    break
        reply.ok = self._reply_to(request)["status"] == "ok"
        if request in self._with_magics:
            assert not _WARNING.search(reply.stderr), f"a magic warned: {reply.stderr}"
        return reply

    def run(self, cell):
        """Run a cell that must succeed."""
        reply = self.finish(self.start(cell))
        assert reply.ok, reply.traceback
        return reply

    def fail(self, cell):
        """Run a cell that must fail."""
        reply = self.finish(self.start(cell))
        assert not reply.ok, f"the cell succeeded: {reply.text}"
        return reply

    def value(self, expression):
        """Evaluate to a literal, without touching the output cache or firing cell events."""
        wanted = {"value": f"ascii(({expression}))"}
        request = self.client.execute("", silent=True, user_expressions=wanted)
        answer = self._reply_to(request)["user_expressions"]["value"]
        assert answer["status"] == "ok", f"{answer['ename']}: {answer['evalue']}"
        return ast.literal_eval(ast.literal_eval(answer["data"]["text/plain"]))

    def complete(self, line):
        return self._reply_to(self.client.complete(line))["matches"]

    def interrupt(self):
        self.manager.interrupt_kernel()

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        self._sockets.cleanup()


def run_script(code, env, cwd, arguments=("-c",)):
    """Run Python source, which must succeed, in a fresh interpreter. Return its output."""
    done = subprocess.run(
        [sys.executable, *arguments, textwrap.dedent(code)],
        env=env,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout
