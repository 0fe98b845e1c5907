import enum


class Dtype(enum.Enum):
    float32 = 0

    bfloat16 = 1

    float16 = 2

class Weight:
    def __init__(self, arg0: int, arg1: int, arg2: int, arg3: int, arg4: Dtype, /) -> None: ...

class Launch:
    @property
    def name(self) -> str: ...

    @property
    def shader(self) -> str: ...

    @property
    def prelude(self) -> str: ...

    @property
    def sizes(self) -> list[int]: ...

    @property
    def threads(self) -> list[int]: ...

    @property
    def group_size(self) -> list[int]: ...

def plan_linear(arg0: Weight, arg1: Dtype, arg2: int, arg3: bool, arg4: int, /) -> Launch: ...

def plan_dequantize(arg0: Weight, arg1: Dtype, arg2: int, /) -> Launch: ...
