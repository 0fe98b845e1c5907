from collections.abc import Mapping, Sequence
import enum


class Driver:
    @staticmethod
    def bind(arg: object, /) -> Driver: ...

    @staticmethod
    def symbols() -> list[str]: ...

class Device:
    def __init__(self, arg0: Driver, arg1: int, /) -> None: ...

    def name(self) -> str: ...

    def major(self) -> int: ...

    def minor(self) -> int: ...

    def multiprocessors(self) -> int: ...

    def shared_bytes(self) -> int: ...

class Function:
    def __init__(self, arg0: Device, arg1: bytes, arg2: str, /) -> None: ...

    def launch(self, arg0: int, arg1: int, arg2: int, arg3: int, arg4: bytes, /) -> None: ...

class Graph:
    def __init__(self, arg: Device, /) -> None: ...

    def add(self, arg0: Function, arg1: int, arg2: int, arg3: int, arg4: bytes, /) -> None: ...

    def launch(self, arg: int, /) -> None: ...

class Nvrtc:
    @staticmethod
    def bind(arg: object, /) -> Nvrtc: ...

    @staticmethod
    def symbols() -> list[str]: ...

    def architectures(self) -> list[int]: ...

    def compile(self, arg0: str, arg1: Mapping[str, str], arg2: Sequence[str], /) -> Output: ...

class Output:
    @property
    def image(self) -> bytes: ...

    @property
    def log(self) -> str: ...

class CublasLt:
    @staticmethod
    def bind(arg: object, /) -> CublasLt: ...

    @staticmethod
    def symbols() -> list[str]: ...

    def version(self) -> int: ...

class Dtype(enum.Enum):
    float32 = 0

    float64 = 1

    float16 = 2

    bfloat16 = 14

    int8 = 3

    int32 = 10

    float8_e4m3fn = 28

    float8_e5m2 = 29

    float4_e2m1fn_x2 = 33

class Compute(enum.Enum):
    float32 = 68

    float64 = 70

    int32 = 72

    tf32 = 77

class Epilogue(enum.Enum):
    none = 1

    bias = 4

    gelu = 32

    bias_gelu = 36

class Scaling(enum.Enum):
    tensor = 0

    row = 3

    mxfp8 = 2

    nvfp4 = 1

class Matrix:
    def __init__(self, arg0: Dtype, arg1: int, arg2: int, arg3: int, arg4: int, /) -> None: ...

class Product:
    def __init__(self, a: Matrix, b: Matrix, d: Matrix, transpose_a: bool, transpose_b: bool, batch: int, compute: Compute, epilogue: Epilogue, bias: Dtype | None, scaling: Scaling | None) -> None: ...

class Handle:
    def __init__(self, arg0: CublasLt, arg1: Device, /) -> None: ...

class Plan:
    def __init__(self, arg0: Handle, arg1: Product, arg2: int, /) -> None: ...

    @property
    def found(self) -> bool: ...

    @property
    def workspace_bytes(self) -> int: ...

    def run(self, arg0: int, arg1: int, arg2: int, arg3: int, arg4: int, arg5: int, arg6: int, arg7: int, arg8: float, /) -> None: ...
