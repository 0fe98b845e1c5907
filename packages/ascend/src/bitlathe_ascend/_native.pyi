import enum


class AclError(RuntimeError):
    pass

def acl_symbols() -> list[str]: ...

def kernel_symbols() -> list[str]: ...

class Dtype(enum.Enum):
    float32 = 0

    float16 = 1

    bfloat16 = 2

    bool = 3

    uint8 = 4

    int8 = 5

    int16 = 6

    int32 = 7

    int64 = 8

class WeightShape:
    def __init__(self, arg0: int, arg1: int, arg2: int, arg3: int, arg4: int, arg5: int, arg6: Dtype, /) -> None: ...

class Device:
    def __init__(self, arg0: object, arg1: object, arg2: int, /) -> None: ...

    def linear(self, arg0: int, arg1: WeightShape, arg2: int, arg3: int, arg4: int, arg5: Dtype, arg6: int, arg7: int, arg8: int, arg9: int, /) -> bool: ...

    def dequantize(self, arg0: int, arg1: WeightShape, arg2: int, arg3: int, arg4: int, arg5: Dtype, arg6: int, arg7: int, arg8: int, arg9: int, /) -> bool: ...

    def mul(self, arg0: int, arg1: Dtype, arg2: object, arg3: object, arg4: object, /) -> bool: ...
