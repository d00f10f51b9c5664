"""The messages that refuse the kinds of task which fastdt would play wrongly."""

VECTOR_REWARD = "gives a vector of rewards, but a return-to-go is a sum of single numbers"
SEVERAL_AGENTS = "has several agents, but a policy acts for one in each environment"
SAME_STEP_RESET = "resets within the step that ends an episode, which loses the final observation"


def refusal(task: str, reason: str) -> ValueError:
    return ValueError(f"{task} cannot be played: it {reason}")
