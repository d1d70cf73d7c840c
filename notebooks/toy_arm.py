"""A small robot dataset: a drawn arm carries a block to a plate. Four of its episodes are spoilt."""

import numpy as np
from gymnasium import spaces
from PIL import Image, ImageDraw

import mmreplay

JOINTS = ["shoulder", "elbow", "gripper"]
COLOURS = {"red": "#d9483b", "green": "#3f9d58", "blue": "#3873d1"}
FROZEN, BLACK, IDLE, SPIKE = 3, 6, 9, 12  # episodes
WIDTH, HEIGHT = 128, 96
BASE, LINK = 64 + 90j, 38  # points are complex numbers


def reach(point):
    """The two angles that put the hand there."""
    elbow = 2 * np.arccos(abs(point - BASE) / (2 * LINK))
    return [np.angle(point - BASE) - elbow / 2, elbow]


def film(states, block, plate, colour):
    for shoulder, elbow, gripper in states:
        points = BASE + LINK * np.cumsum([0, np.exp(1j * shoulder), np.exp(1j * (shoulder + elbow))])
        block = points[2] if gripper < 0.3 else block
        image = Image.new("RGB", (WIDTH, HEIGHT), "#e4d3b4")
        pen = ImageDraw.Draw(image)
        pen.ellipse(around(plate, 13), "white", "#b8ab93")
        pen.line([(point.real, point.imag) for point in points], "#4a5568", 7)
        for point, radius in zip(points, (9, 5, 7 + 3 * gripper), strict=True):
            pen.ellipse(around(point, radius), "#252d3a")
        pen.rectangle(around(block, 5), colour)
        yield np.asarray(image)


def around(point, radius):
    return point.real - radius, point.imag - radius, point.real + radius, point.imag + radius


def demonstrate(number, steps):
    """The frames, states and actions, and the task."""
    rng, name = np.random.default_rng(number), list(COLOURS)[number % len(COLOURS) - number // 4 % 2]
    block, plate = rng.uniform([18, 90], [38, 108]) + 1j * rng.uniform(36, 56, 2)
    home, pick, place = reach(64 + 50j), reach(block), reach(plate)
    poses = np.array([[*home, 1], [*pick, 1], [*pick, 0], [*place, 0], [*place, 1], [*home, 1]])
    times = np.linspace(0, 1, int(steps * rng.uniform(0.85, 1.15))) * (number != IDLE)
    actions = np.column_stack([np.interp(times, [0, 0.3, 0.4, 0.75, 0.85, 1], joint) for joint in poses.T])
    states = np.concatenate([actions[:1], actions]) + rng.normal(0, 0.002, (len(actions) + 1, 3))
    frames = np.array(list(film(states, block, plate, COLOURS[name])))
    if number == FROZEN:
        frames[steps // 3 :] = frames[steps // 3]
    if number == BLACK:
        frames[:] = 0
    if number == SPIKE:
        actions[steps // 2, 1] = 40
    return frames, states, actions, f"put the {name} block on the plate"


def record(path, episodes=16, steps=40):
    """Writes a store at `path`."""
    joints, camera = spaces.Box(-np.inf, np.inf, (3,)), spaces.Box(0, 255, (HEIGHT, WIDTH, 3), np.uint8)
    with mmreplay.create(path, spaces.Dict(top=camera, state=joints), joints, reward_space=None) as buffer:
        buffer.info.update(fps=10, names={"action": JOINTS, "obs/state": JOINTS})
        for number in range(episodes):
            frames, states, actions, task = demonstrate(number, steps)
            obs, next_obs = ({"top": frames[at], "state": states[at]} for at in (np.s_[:-1], np.s_[1:]))
            is_last = np.arange(len(actions)) == len(actions) - 1
            buffer.extend(obs, actions, None, next_obs, is_last, np.zeros_like(is_last))
            buffer.set_episode_info(number, {"task": task})
