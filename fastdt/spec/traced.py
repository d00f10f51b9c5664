"""A model that `fastdt.trace` has compiled."""

from dataclasses import dataclass, field

from fastdt.spec.model import PolicySpec, Shape


@dataclass(frozen=True)
class TracedSpec(PolicySpec):
    """Its checkpoint holds a finished program as its one tensor, and no PyTorch weights."""

    n_bytes: int = field(kw_only=True)  # of the program

    title = "traced model"
    weight_type = "uint8"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention != "window":
            raise ValueError(
                "a traced model attends as its own code does, so attention stays 'window'"
            )

    @property
    def tied_to_context(self) -> str:
        return "traced layers"

    def weight_shapes(self) -> dict[str, Shape]:
        return {"program": (self.n_bytes,)}
