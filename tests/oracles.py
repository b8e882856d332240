"""The mathematics again, in NumPy and SciPy, by finite differences. It shares no product code."""

import itertools

import numpy as np
from scipy import stats

H = np.array([[2.0, 0.5], [0.5, 1.0]])
B = np.array([1.0, -2.0])


def gradient(function, point, h=1e-4):
    """Central differences in a vector. The result has that vector's index first."""
    point = np.asarray(point, float)
    shifts = h * np.eye(len(point))
    return np.array([(function(point + s) - function(point - s)) / (2 * h) for s in shifts])


def steps_on_a_line(log_density, theta, q, low, high, velocity=lambda x: x, points=40_000):
    """WPO's cross term and step, and NPG's step, for one action dimension, by the midpoint rule."""
    a = low + (np.arange(points) + 0.5) * (high - low) / points
    h = 1e-3 * (high - low) / 100
    a = a[(a - h > low) & (a + h < high)]
    mass = np.exp(log_density(theta, a)) * (high - low) / points
    score = gradient(lambda t: log_density(t, a), theta)
    mixed = gradient(lambda t: (log_density(t, a + h) - log_density(t, a - h)) / (2 * h), theta)
    cross = mixed @ (mass * velocity((q(a + h) - q(a - h)) / (2 * h)))
    fisher = (score * mass) @ score.T
    return cross, np.linalg.solve(fisher, cross), np.linalg.solve(fisher, score @ (mass * q(a)))


def normal(theta, a):
    return stats.norm.logpdf(a, *theta)


def beta(theta, a):
    return stats.beta.logpdf(a, *theta)


def two_normals(theta, a):
    first = 1 / (1 + np.exp(-theta[0]))
    parts = stats.norm.pdf(a, theta[1], theta[3]), stats.norm.pdf(a, theta[2], theta[4])
    return np.log(first * parts[0] + (1 - first) * parts[1])


def logistic(theta, a):
    return stats.logistic.logpdf(a, *theta)


def sylvester_by_columns(factor, change):
    """The lower-triangular X with L Xᵀ + X Lᵀ = change, one entry at a time."""
    x = np.zeros_like(factor)
    for j in range(len(factor)):
        for i in range(j, len(factor)):
            known = factor[i] @ x[j] + x[i] @ factor[j]
            x[i, j] = (change[i, j] - known) / (factor[j, j] * (2 if i == j else 1))
    return x


def random_mdp(rng, states, actions):
    """Transitions, rewards in [0, 1], and a start distribution."""
    transition = rng.dirichlet(np.full(states, 0.3), (states, actions))
    return transition, rng.random((states, actions)), rng.dirichlet(np.full(states, 5.0))


def action_values(transition, reward, gamma, policy):
    """Q, by solving the Bellman equation over pairs."""
    chain = np.einsum("sat,tb->satb", transition, policy).reshape(reward.size, -1)
    return np.linalg.solve(np.eye(reward.size) - gamma * chain, reward.ravel()).reshape(
        reward.shape
    )


def state_occupancy(transition, start, gamma, policy):
    chain = np.einsum("sa,sat->st", policy, transition)
    terms = itertools.accumulate(range(3000), lambda d, _: gamma * d @ chain, initial=start)
    return (1 - gamma) * sum(terms)


def value_iteration(transition, reward, gamma):
    q = np.zeros_like(reward)
    for _ in range(3000):
        q = reward + gamma * transition @ q.max(-1)
    return q


def pair_occupancy(transition, gamma, policy):
    """The discounted occupancy of each state and action, started from uniform pairs."""
    chain = np.einsum("sat,tb->satb", transition, policy).reshape(policy.size, policy.size)
    first = np.full(policy.size, (1 - gamma) / policy.size)
    return np.linalg.solve(np.eye(policy.size) - gamma * chain.T, first).reshape(policy.shape)
