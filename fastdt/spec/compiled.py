"""A model of which only the program is left: it was traced, or read from a program file."""

from dataclasses import dataclass

from fastdt._util.plain_data import check_range
from fastdt.spec.model import MAX_CONTEXT, MAX_LAYERS, Attention, PolicySpec, Shape


@dataclass(frozen=True, kw_only=True)
class CompiledSpec(PolicySpec):
    """Its checkpoint holds a finished program as its one tensor, and no PyTorch weights."""

    n_bytes: int  # of the program
    compiled_attention: Attention = "window"
    earlier_steps: int = 0  # that influence an action from before the context, if it slides
    return_token: bool = True
    reward_head: bool = False
    lstm: bool = False

    title = "compiled model"
    weight_type = "uint8"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("earlier_steps", self.earlier_steps, 0, MAX_LAYERS * MAX_CONTEXT)
        if self.attention != self.compiled_attention:
            raise ValueError(
                f"this model is already compiled, so attention stays {self.compiled_attention!r}"
            )

    @property
    def history_steps(self) -> int:
        return self.context + self.earlier_steps

    @property
    def tied_to_context(self) -> str:
        return "compiled layers"

    def weight_shapes(self) -> dict[str, Shape]:
        return {"program": (self.n_bytes,)}
