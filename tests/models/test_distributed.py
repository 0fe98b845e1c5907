from pathlib import Path

from models.launch import torchrun


def test_two_processes_match_one(tmp_path):
    torchrun(2, Path(__file__).with_name("ranks.py"), tmp_path)
