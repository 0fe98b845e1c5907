import json
import subprocess
import sys

from wheels.dist import ROOT, VENDORS


def jobs(*runners):
    command = [sys.executable, ROOT / ".github" / "jobs.py", *runners]
    return subprocess.run(command, capture_output=True, text=True)


def lists(*runners):
    pairs = (line.split("=", 1) for line in jobs(*runners).stdout.splitlines())
    return {key: json.loads(value) for key, value in pairs}


def test_each_platform_builds_the_native_wheels_that_its_extras_ask_for():
    assert {job["platform"]: job["native"] for job in lists()["platforms"]} == {
        "linux-x86_64": "core cpu cuda ascend arrayfire",
        "linux-arm64": "core cpu cuda ascend arrayfire",
        "macos-arm64": "core cpu mps arrayfire",
        "windows-x86_64": "core cpu cuda arrayfire",
    }


def test_devices_get_jobs_only_where_there_is_a_runner():
    assert [job["vendor"] for job in lists()["vendors"]] == VENDORS
    assert lists()["devices"] == []
    assert [job["vendor"] for job in lists("nvidia")["devices"]] == ["cuda", "cutedsl"]
    assert "no vendor runs on ['nvida']" in jobs("nvida").stderr
