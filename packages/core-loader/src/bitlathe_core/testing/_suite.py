"""The pytest class that drives a backend through the contract."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, ClassVar

import torch

from bitlathe_core.contract import CONTRACT_VERSION, Backend, Call, Kernel, Refusal
from bitlathe_core.testing import _decoder_cases, _dense_cases, _quantize_cases, _weight_cases
from bitlathe_core.testing._case import Case
from bitlathe_core.testing._format2_cases import format2_cases
from bitlathe_core.testing._invariance_cases import invariance_cases

if TYPE_CHECKING:  # `bitlathe verify` runs the cases where pytest is not installed
    import pytest

GRIDS: dict[str, Callable[[bool], Iterable[Case]]] = {
    "linear": _weight_cases.linear_cases,
    "embedding": _weight_cases.embedding_cases,
    "dequantize": _weight_cases.dequantize_cases,
    "quantize": _quantize_cases.quantize_cases,
    "matmul": _dense_cases.matmul_cases,
    "scaled_matmul": _dense_cases.scaled_matmul_cases,
    "mul": _dense_cases.mul_cases,
    "decode": _decoder_cases.decode_cases,
}


class Conformance:
    """Subclass this as `TestSomething`, with a fixture `backend` that gives a probed Backend.

    pytest runs a quick set of cases, or the whole grid if it has an option `--full` that is set.
    It counts a declared refusal as skipped, since no kernel ran.
    """

    device: ClassVar[str] = "cpu"
    operations: ClassVar[tuple[str, ...]] = ("linear", "embedding", "dequantize")
    """All that the backend offers."""
    format_additions: ClassVar[tuple[str, ...]] = ()
    """All that it takes of format 2."""

    _is_run_by_pytest = False

    def setup_method(self) -> None:
        self._is_run_by_pytest = True

    def may_refuse(self, call: Call) -> bool:
        """The backend's declared limits. Any other refusal fails."""
        return False

    @classmethod
    def cases(cls, full: bool = False) -> list[Case]:
        cases = [case for operation in cls.operations for case in GRIDS[operation](full)]
        return [*cases, *format2_cases(cls.operations, cls.format_additions, full)]

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if metafunc.function.__name__ == "test_case":
            full = metafunc.config.getoption("--full", default=False)
            metafunc.parametrize("case", self.cases(bool(full)), ids=str)

    def test_declarations(self, backend: Backend) -> None:
        assert backend.contract == CONTRACT_VERSION, f"it is for contract {backend.contract}"
        assert set(backend.operations) == set(self.operations), (
            f"it offers {backend.operations}, but {type(self).__name__}.operations is "
            f"{self.operations}"
        )
        calls = [case.call(torch.device(self.device)) for case in self.cases()]
        taken = {call.operation for call in calls if isinstance(backend.select(call), Kernel)}
        assert taken == set(self.operations), f"it refuses every {set(self.operations) - taken}"

    def test_batch_invariance(self, backend: Backend, pytestconfig: pytest.Config) -> None:
        """If the backend declares it."""
        device = torch.empty(0, device=self.device).device
        cases = invariance_cases(backend, bool(pytestconfig.getoption("--full", default=False)))
        compared = [case.check(backend, device) for case in cases]
        assert any(compared) or not compared, "it refuses every call that would test its promise"

    def test_case(self, backend: Backend, case: Case) -> None:
        # A tensor's device has an index where the name may have none.
        device = torch.empty(0, device=self.device).device
        call = case.call(device)
        answer = backend.select(call)
        if isinstance(answer, Refusal):
            assert self.may_refuse(call), f"refused within its limits: {answer.reason}\n{call}"
            assert answer.reason, f"refused without a reason\n{call}"
            if self._is_run_by_pytest:  # a caller's own loop over the cases must go on
                import pytest

                pytest.skip("a declared refusal")
        else:
            assert isinstance(answer, Kernel), f"select returned {answer!r}"
            case.check(answer, device)
