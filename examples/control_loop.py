"""Plays one episode with the bundled Hopper policy. Needs `pip install 'fastdt[envs]'`."""

from importlib.resources import files

import envpool

import fastdt

policy = fastdt.Policy.load(str(files("fastdt") / "bundled" / "hopper.safetensors"))
policy.reset(target_return=3700)

# EnvPool's arrays have a row for each environment, and here there is one.
env = envpool.make_gymnasium("Hopper-v4", num_envs=1, seed=0)
obs, _ = env.reset()
reward, total, done = 0.0, 0.0, False
while not done:
    action = policy.act(obs[0], reward)  # The policy keeps the history and the return-to-go.
    obs, rewards, terminated, truncated, _ = env.step(action[None])
    reward, done = rewards[0], terminated[0] or truncated[0]
    total += reward

print(f"Return: {total:.0f}")
