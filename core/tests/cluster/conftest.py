import contextlib
import types

import pytest

from modelbay.cluster.local import LocalRay


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Two nodes on loopback. Each has a cache of its own, as machines without a shared disk do."""
    ray = pytest.importorskip("ray")
    homes = [tmp_path_factory.mktemp("node") for _ in range(2)]
    with contextlib.ExitStack() as stack:

        def node(home, **more):
            started = LocalRay({"num_cpus": 2, **more}, {"MODELBAY_HOME": str(home)})
            return stack.enter_context(contextlib.closing(started))

        head = node(homes[0])
        other = node(homes[1], gcs_address=head.address)
        stack.callback(ray.shutdown)
        yield types.SimpleNamespace(address=head.address, homes=homes, other=other)
