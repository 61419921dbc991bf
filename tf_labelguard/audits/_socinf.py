"""SocInf (Liu, Wang, Peng, Huang, Li and Cheng 2019): membership inference through a mimic of the target."""

import numpy as np
from sklearn.cluster import KMeans

from tf_labelguard.attacks._learners import quietly
from tf_labelguard.audits._result import attack_model
from tf_labelguard.audits._targets import Records, is_text

_STEPS, _BATCH = 600, 128


def synthesise(known: Records, count: int, source: str, rng: np.random.Generator) -> Records:
    """Step 1: independent columns, from their "marginals", or uniform over what their "format" allows."""
    columns = {}
    for name, values in known.columns.items():
        if source == "marginals":
            columns[name] = rng.choice(values, count)
        elif len(levels := np.unique(values)) <= 20 or is_text(values):
            columns[name] = rng.choice(levels, count)
        else:
            columns[name] = rng.uniform(np.nanmin(levels), np.nanmax(levels), count).astype(values.dtype)
    return Records(columns, known.shape)


def cluster(answers: np.ndarray, seed: int) -> np.ndarray:
    """Step 2: in each predicted class, the more confident of two clusters stands for the training data."""
    inside = np.arange(len(answers)) % 2 == 0  # For a class whose answers are all alike.
    for label in range(answers.shape[1]):
        rows = np.flatnonzero(answers.argmax(1) == label)
        if len(np.unique(answers[rows], axis=0)) > 1:
            with quietly():
                means = KMeans(2, n_init=3, random_state=seed).fit(answers[rows])
            inside[rows] = means.labels_ == means.cluster_centers_[:, label].argmax()
    return inside


def mimic(x: np.ndarray, answers: np.ndarray, inside: np.ndarray, seed: int) -> np.ndarray:
    """Step 3: a generator learns to answer the inside records so that a critic takes it for the target.

    Returns its answers to all of `x`.
    """
    import keras
    import tensorflow as tf

    def network(inputs: int, outputs: int, offset: int) -> keras.Model:
        first, second = (keras.initializers.GlorotUniform(4 * seed + offset + layer) for layer in (0, 1))
        hidden = keras.layers.Dense(64, "leaky_relu", kernel_initializer=first)
        last = keras.layers.Dense(outputs, kernel_initializer=second)
        return keras.Sequential([keras.Input([inputs]), hidden, last])

    classes, known, real = answers.shape[1], tf.constant(x[inside]), tf.constant(answers[inside], tf.float32)
    # The critic gives a weight for each class's score, so it judges the record and the answer together.
    generator, critic = network(x.shape[1], classes, 0), network(x.shape[1], classes, 2)
    optimizer = keras.optimizers.Adam(3e-3, beta_1=0.5)
    optimizer.build([*critic.trainable_variables, *generator.trainable_variables])

    def step(rows: tf.Tensor) -> None:
        records, truth = tf.gather(known, rows), tf.gather(real, rows)
        with tf.GradientTape(persistent=True) as tape:
            weights, forged = critic(records), tf.nn.softmax(generator(records))
            genuine, fake = (tf.reduce_sum(weights * scores, 1) for scores in (truth, forged))
            fooled = tf.nn.softplus(-genuine) + tf.nn.softplus(fake) + 0.01 * tf.reduce_sum(weights**2, 1)
            critic_loss, generator_loss = tf.reduce_mean(fooled), tf.reduce_mean(tf.nn.softplus(-fake))
        of_critic = tape.gradient(critic_loss, critic.trainable_variables)
        optimizer.apply([*of_critic, *tape.gradient(generator_loss, generator.trainable_variables)])

    train = tf.function(step, autograph=False).get_concrete_function(tf.TensorSpec([_BATCH], tf.int64))
    for rows in np.random.default_rng(seed).integers(len(known), size=(_STEPS, _BATCH)):
        train(tf.constant(rows))
    return np.asarray(tf.nn.softmax(generator(x)), float)


def attack(x: np.ndarray, answers: np.ndarray, scored: np.ndarray, seed: int) -> tuple[np.ndarray, float]:
    """Step 4. Returns scores for the target's `scored` answers, and how often the mimic picks its class."""
    inside = cluster(answers, seed)
    mimicked = mimic(x, answers, inside, seed)
    agreement = float(np.mean(mimicked.argmax(1)[inside] == answers.argmax(1)[inside]))

    def features(scores: np.ndarray) -> np.ndarray:
        return np.hstack([scores, np.sort(scores, 1)[:, -3:]])

    return attack_model(features(mimicked), inside, seed)(features(scored)), agreement
