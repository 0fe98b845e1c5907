from cuda.stand_in.machine import DEVICE, HAS_GPU
from verify.running import verify


def test_verify_passes(tmp_path):
    stand_in = None if HAS_GPU else "cuda.stand_in.machine:install"
    run = verify(tmp_path, f"--device={DEVICE}", stand_in=stand_in)
    sections = "routed experts", "scaled_matmul", "graph capture", "LoRA step"
    run.assert_passed("cuda", *sections, "decode", "format 2", "batch invariance", "engine")
    generation, *products = run.backend("cuda")["race"]
    assert generation["kernel"].endswith("native step")
    assert [race["case"].split()[-1] for race in products] == ["eager", "graph"]
