import argparse
import os
import zlib

import pytest


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """The commands keep what they quantize, which must not land among the user's files."""
    with pytest.MonkeyPatch.context() as patch:
        if "BITLATHE_CACHE" not in os.environ:
            patch.setenv("BITLATHE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def shard(text):
    index, count = map(int, text.split("/"))
    if not 1 <= index <= count:
        raise argparse.ArgumentTypeError(f"I must be from 1 to N, got {text}")
    return index - 1, count


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the whole conformance grid")
    parser.addoption("--shard", type=shard, metavar="I/N", help="run one of N even parts")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """A test's part follows from its name alone, so parts from different commits add up."""
    if config.getoption("--shard"):
        index, count = config.getoption("--shard")
        items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % count == index]
