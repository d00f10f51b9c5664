"""A model of which only the program is left: it was traced, or read from a program file."""

from dataclasses import dataclass

from fastdt._util.plain_data import check_range
from fastdt.spec.model import MAX_CONTEXT, MAX_LAYERS, Attention, PolicySpec
from fastdt.spec.spaces import Shape


@dataclass(frozen=True, kw_only=True)
class CompiledSpec(PolicySpec):
    """Its checkpoint holds a finished program as its one tensor, and no PyTorch weights."""

    n_bytes: int  # of the program
    compiled_attention: Attention = "window"
    compiled_history: int | None = None  # its `history_steps`, if that is not the context
    return_token: bool = True
    reward_head: bool = False
    lstm: bool = False

    title = "traced or compiled model"
    weight_type = "uint8"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("compiled_history", self.history_steps, 1, MAX_LAYERS * MAX_CONTEXT)
        if self.attention != self.compiled_attention:
            raise ValueError(
                f"this model is already compiled, so attention stays {self.compiled_attention!r}"
            )

    @property
    def history_steps(self) -> int:
        return self.context if self.compiled_history is None else self.compiled_history

    @property
    def tied_to_context(self) -> str:
        return "compiled layers"

    def weight_shapes(self) -> dict[str, Shape]:
        return {"program": (self.n_bytes,)}
