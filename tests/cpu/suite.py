"""The conformance suite, with one more case for each compiled kernel: width, span and rows."""

from itertools import cycle, product
from typing import get_args

import torch

from bitlathe_core.testing import Conformance
from bitlathe_core.testing._decoder_cases import ExpertsCase, ProjectCase
from bitlathe_core.testing._format2_cases import ENCODINGS, EncodedLinearCase
from bitlathe_core.testing._weight_cases import Inputs, LinearCase


class CpuConformance(Conformance):
    operations = ("linear", "embedding", "dequantize", "quantize", "decode")
    format_additions = ("table", "two-level")

    @classmethod
    def cases(cls, full=False):
        dtypes = torch.float32, torch.float16
        groups, rows = (16, 32, 64), (*range(1, 7), 19, 20)
        shape = 35, 570
        return [
            *super().cases(full),
            *(
                LinearCase(bits, group, shape, *dtypes, count, False, True, "lossless")
                for bits, group, count in product(range(1, 9), groups, rows)
            ),
            *(
                EncodedLinearCase(
                    bits, group, shape, *dtypes, count, False, True, "lossless", "table"
                )
                for bits, group, count in product((3, 4), groups, rows)
            ),
        ]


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
            ProjectCase(torch.float32, False, 100, 200, (3, 8, None), 4),
            ExpertsCase(torch.float32, False, 400, 4, 2, "silu"),
        ]
