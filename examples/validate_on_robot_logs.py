"""From a robot's CSV log to a validated policy, and its file for C. Needs `fastdt[train,arrow]`."""

import numpy as np

import fastdt

# A stand-in for your log: an operator moves two joints to a goal, 60 times.
rng, rows = np.random.default_rng(0), []
for trial in range(60):
    (angles, goal), speeds = rng.uniform(-1, 1, (2, 2)), np.zeros(2)
    for _ in range(30):
        torques = np.clip(4 * (goal - angles) - 2 * speeds, -2, 2) + rng.normal(0, 0.02, 2)
        rows.append([trial, *angles, *speeds, *goal, *torques])
        speeds = speeds + 0.2 * torques
        angles = angles + 0.2 * speeds
header = "trial,angle_0,angle_1,speed_0,speed_1,goal_0,goal_1,torque_0,torque_1"
np.savetxt("arm.csv", rows, "%.6g", ",", header=header, comments="")

# With no environment, training holds out a tenth of the trials and keeps the best policy by them.
fastdt.train(
    "arm.csv",
    "runs/arm",
    observations=["angle_*", "speed_*", "goal_*"],
    actions="torque_*",
    episode="trial",
    behavior_cloning=True,  # The log has no rewards.
    width=32,
    context=4,
    steps=600,
    learning_rate=5e-3,
    overwrite=True,
)

# The run knows how its log is read, and which trials it trained on.
validation = fastdt.validate("runs/arm", "arm.csv")
print(validation)
validation.plot("arm.png")

file = fastdt.Policy.load("runs/arm").save("arm.fastdt")
print(f"Build examples/cpp, and run: control_loop {file}")
