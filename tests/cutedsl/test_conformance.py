import torch
from cutedsl.helpers import DEVICE

from bitlathe_core.testing import Conformance
from bitlathe_cutedsl._variant import ROW_TILES, SPANS, Variant


def variant_of(case):
    return Variant.of(case.call(DEVICE))


def features(case):
    variant = variant_of(case)
    per_span = variant.bits, f"{variant.rows} rows", variant.dtype, f"{variant.scale_dtype} scales"
    return {case.inputs, *((variant.span, feature) for feature in per_span)}


class TestCutedsl(Conformance):
    device = DEVICE.type
    operations = ("linear",)

    @classmethod
    def cases(cls, full=False):
        """Compiling takes most of the time, so the quick set keeps to a few variants.

        They are those of the self-test, and as many more as it takes to have every feature.
        """
        cases = super().cases(full)
        if full:
            return cases
        chosen = {
            Variant(bits, 32, rows, "float32", "float16") for bits in range(1, 9) for rows in (1, 4)
        }
        while True:
            kept = [case for case in cases if variant_of(case) in chosen]
            seen = set().union(*map(features, kept))
            best = max(cases, key=lambda case: len(features(case) - seen))
            if features(best) <= seen:
                return kept
            chosen.add(variant_of(best))

    def test_the_quick_set_has_every_width_tile_and_dtype_in_every_span(self):
        variants = {variant_of(case) for case in self.cases()}
        dtypes = {str(t)[6:] for t in (torch.float32, torch.bfloat16, torch.float16)}
        for span in SPANS:
            some = [variant for variant in variants if variant.span == span]
            assert {variant.bits for variant in some} == set(range(1, 9))
            assert {variant.rows for variant in some} == set(ROW_TILES)
            assert {variant.dtype for variant in some} == dtypes
            assert {variant.scale_dtype for variant in some} == dtypes
