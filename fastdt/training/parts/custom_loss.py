"""A loss that the user gives to `fastdt.train`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn


class Prediction(NamedTuple):
    """What a `loss` function is given: B windows of T steps, in the model's units."""

    loss: Tensor  # [B, T]: fastdt's own loss on the actions
    predicted: Tensor  # [B, T, n_actions]: the likeliest actions within ±1, or the logits
    outputs: Any  # all that the model returned
    returns: Tensor  # [B, T], scaled returns-to-go
    states: Tensor  # [B, T, ...], normalised
    actions: Tensor  # [B, T, n_actions]: the data's, within ±1 or one-hot
    timesteps: Tensor  # [B, T]
    mask: Tensor  # [B, T], false on padding
    rewards: Tensor  # [B, T], in raw units
    model: nn.Module


Loss = Callable[[Prediction], Tensor | Mapping[str, Tensor]]


def apply_loss(
    loss: Loss, prediction: Prediction, names: Sequence[str]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of each step [B, T], and the named terms that it is the sum of, if it has any.

    `names` are those of its terms in earlier calls.
    """
    if isinstance(loss, nn.Module):
        trained = {*prediction.model.parameters()}
        if any(x.requires_grad and x not in trained for x in loss.parameters()):
            raise ValueError("only the model's parameters are trained, so move the loss's there")
    result, shape = loss(prediction), prediction.mask.shape

    def per_step(term: object) -> Tensor:
        if not isinstance(term, Tensor) or term.shape not in ((), shape):
            got = f"the shape {tuple(term.shape)}" if isinstance(term, Tensor) else repr(type(term))
            raise ValueError(
                f"loss must give a scalar tensor, one of shape {tuple(shape)} with a value for "
                f"each step, or a dict of those, and gave {got}"
            )
        return term.float().expand(shape)

    if isinstance(result, Mapping) and result:
        terms = {f"loss/{name}": per_step(term) for name, term in result.items()}
        first, *others = terms.values()
        total = sum(others, first)
    else:
        total, terms = per_step(result), {}
    if names and {*names} != terms.keys():
        raise ValueError("loss must give the same terms at every call: give a zero for an idle one")
    terms = {name: terms[name] for name in names} or terms
    if prediction.loss.requires_grad and not total.requires_grad:
        raise ValueError("loss gave a tensor with no gradient, so nothing could be learned")
    return total, terms
