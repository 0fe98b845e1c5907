"""The conformance suite, with cases that reach each compiled kernel: width, span and rows."""

from dataclasses import dataclass
from itertools import cycle, product
from typing import get_args

import numpy as np
import pytest
import torch

from bitlathe_core.testing import Conformance
from bitlathe_core.testing._decoder_cases import ExpertsCase, ProjectCase
from bitlathe_core.testing._format2_cases import ENCODINGS, EncodedLinearCase
from bitlathe_core.testing._invariance_cases import LinearInvariance
from bitlathe_core.testing._weight_cases import Inputs, LinearCase


class OwnOutliers:
    """Each row has one more huge value, which only float32 keeps. 32 rows meet a block's inputs."""

    def _activations(self, rng):
        x, rows = super()._activations(rng), np.arange(self.rows)
        x[rows, rows * 33 % (x.shape[1] // 32 * 32)] = np.abs(x).max(1) * 32 * (-1) ** rows
        return x


@dataclass(frozen=True)
class OutlierCase(OwnOutliers, LinearCase):
    pass


@dataclass(frozen=True)
class EncodedOutlierCase(OwnOutliers, EncodedLinearCase):
    pass


def one_case_for_each_method(rows):
    shared = (35, 570), torch.float32, torch.float16, rows, False, True, "lossless"
    tables = (3, "table"), (4, "table+blocks"), (4, "narrow-table")
    for group in (16, 32, 64):
        yield from (OutlierCase(bits, group, *shared) for bits in range(1, 9))
        yield from (EncodedOutlierCase(bits, group, *shared, table) for bits, table in tables)


class CpuConformance(Conformance):
    operations = ("linear", "embedding", "dequantize", "quantize", "decode")
    format_additions = ("table", "two-level")

    @classmethod
    def cases(cls, full=False):
        """Every method gets its own cases here, so a fifth of the others for `linear` will do."""
        cases = super().cases(full)
        linear = [case for case in cases if isinstance(case, LinearCase)]
        others = [case for case in cases if not isinstance(case, LinearCase)]
        return [*others, *linear[:: 1 if full else 5], *one_case_for_each_method(38)]

    @pytest.mark.parametrize("whole", list(one_case_for_each_method(20)), ids=str)
    def test_all_kernels_of_a_method_agree(self, backend, whole):
        assert LinearInvariance(whole).check(backend, torch.device("cpu"))


class MatrixUnitConformance(Conformance):
    """For AMX and i8mm, which take many rows and leave all else to another instruction set."""

    operations = CpuConformance.operations
    format_additions = CpuConformance.format_additions

    @classmethod
    def cases(cls, full=False):
        inputs = cycle(get_args(Inputs))
        dtypes = cycle((torch.float32, torch.bfloat16, torch.float16))
        sizes = cycle(
            (((35, 570), 96), ((70, 100), 113), ((17, 1104), 99), ((280, 64), 530), ((1, 63), 97))
        )
        cases = []
        for bits, group in product(range(1, 9), (16, 32, 48, 64, 128, None)):
            shape, rows = next(sizes)
            kinds = next(dtypes), torch.float16
            cases.append(LinearCase(bits, group, shape, *kinds, rows, False, True, next(inputs)))
        for bits, encoding in zip(cycle((4, 3, 6, 2, 4)), [*ENCODINGS] * 2):
            weight = bits, 32, (35, 570), torch.float32, torch.float16
            cases.append(EncodedLinearCase(*weight, 96, False, True, "lossless", encoding))
        return [
            *{type(case): case for case in super().cases()}.values(),
            *cases,
            *one_case_for_each_method(70),
            ProjectCase(torch.float32, False, 100, 200, (3, 8, None), 4),
            ExpertsCase(torch.float32, False, 400, 4, 2, "silu"),
        ]
