import pytest


@pytest.mark.needs("ipyparallel")
def test_engines_get_distinct_gpus(kernel, machine):
    host = machine({"devices": [{}] * 2})
    k = kernel(host)
    k.run("import ipyparallel\ncluster = ipyparallel.Cluster(n=2)")
    try:
        k.run("engines = cluster.start_and_connect_sync()\nengines.activate()")
        k.run("%px %load_ext nbgpu")
        assert k.run("%px %gpu auto").text.count("is cuda:0 in this kernel") == 2
        k.run("%px from nbgpu.hardware import cuda, discovery; discovery.start_cuda()")
        k.run("%px (got,) = cuda.visible_uuids()")
        expected = sorted(gpu["uuid"] for gpu in host.spec["devices"])
        assert sorted(k.value("engines[:]['got']")) == expected
    finally:
        k.run("cluster.stop_cluster_sync()")
