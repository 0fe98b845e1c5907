import os

import pytest

import bitlathe
from arrayfire import helpers
from arrayfire.standins import Standins
from bitlathe_arrayfire import get_backend, set_backend


@pytest.fixture(scope="session")
def standins(tmp_path_factory):
    return Standins(tmp_path_factory.mktemp("objects"))


@pytest.fixture(scope="session")
def installation(standins, tmp_path_factory):
    """Points this process at the real libraries, if AF_PATH names any, and at stand-ins."""
    root = tmp_path_factory.mktemp("arrayfire")
    for kind in set(helpers.kinds()) - set(helpers.real_kinds()):
        standins.install(root / "lib", kind.name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AF_PATH", os.pathsep.join(filter(None, [str(root), helpers.REAL_PATH])))
        yield root


@pytest.fixture(params=helpers.kinds(), ids=helpers.label)
def kind(request, installation):
    """Each library in turn, made the current one."""
    set_backend(request.param)
    is_standin = installation in get_backend().library.path.parents
    assert is_standin != (request.param in helpers.real_kinds())
    return request.param


@pytest.fixture
def forced(kind):
    with bitlathe.use("arrayfire"):
        yield
