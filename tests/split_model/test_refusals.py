"""Routes around the cut, and labels that would stay exposed, are refused at once."""

import keras
import numpy as np
import pytest
from ctr_models import click_log, deepfm, esmm, fit, fresh_key
from keras import layers

import tf_labelguard as lg


def model_with(route):
    theirs, own = keras.Input([4], name="theirs"), keras.Input([4], name="own")
    below = layers.Dense(4, name="below")
    hidden = below(theirs)
    logit = layers.Dense(1)(layers.Concatenate()([layers.Dense(4, name="cut")(hidden), own]))
    beside = {
        "input": lambda: theirs,
        "skip": lambda: hidden,
        "shared": lambda: below(own),
        "own": lambda: own,
    }
    return keras.Model([theirs, own], logit + layers.Dense(1, name="wide")(beside[route]()))


@pytest.mark.parametrize(
    ("route", "options", "message"),
    [
        ("input", {}, "'wide' reads the input 'theirs'.*cut="),
        ("skip", {}, "'wide' reads the layer 'below'.*cut="),
        ("shared", {}, "Both halves use 'below'.*a layer of its own"),
        ("own", {"partner_inputs": ["theirs", "own"]}, "reads the input 'own', which is the partner's.*cut="),
        ("own", {"partner_inputs": []}, "depends on 'theirs'"),
        ("own", {"cut": "cutt"}, "no layer 'cutt'.*'cut'"),
        ("own", {"shadow_inputs": "theirs"}, "your own inputs are 'own'"),
        ("own", {"public": "clicks"}, "public names 'clicks'"),
        ("own", {"guard": "sumkl"}, "no guard named 'sumkl'"),
        ("own", {"guard": lg.SumKLNoise(), "sum_kl": 1}, "has its settings already"),
    ],
)
def test_the_refusal_names_the_cause_and_the_cure(route, options, message):
    with pytest.raises(ValueError, match=message):
        lg.protect(model_with(route), **{"cut": "cut", **options})


def test_the_cure_works():
    model = lg.protect(model_with("input"), cut=["cut", "wide"], partner_inputs="theirs")
    assert (list(model.cut_specs), model.partner_inputs, model.own_inputs) == (
        ["cut", "wide"],
        ["theirs"],
        ["own"],
    )


def test_a_wide_part_that_is_left_out_of_the_cut():
    with pytest.raises(ValueError, match="route around the cut"):
        lg.protect(deepfm()[0], cut="vectors")


def test_weights_that_are_shared_through_a_closure():
    last = layers.Dense(1)
    last.build((None, 4))
    x = keras.Input([4])
    cut = layers.Lambda(lambda x: x * last.kernel[:, 0], output_shape=(4,), name="cut")(layers.Dense(4)(x))
    model = lg.protect(keras.Model(x, last(cut)), cut="cut", guard="max-norm")
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    with pytest.raises(ValueError, match="Both halves use"):
        model.train_on_batch(np.ones((2, 4)), np.ones(2))


def test_a_layer_inside_a_nested_model_and_a_subclassed_model():
    inner = keras.Sequential([layers.Dense(2, name="deep")], name="tower")
    with pytest.raises(ValueError, match="inside 'tower'"):
        lg.protect(keras.Sequential([keras.Input([2]), inner, layers.Dense(1)]), cut="deep")
    with pytest.raises(ValueError, match="SplitModel"):
        lg.protect(type("Mine", (keras.Model,), {})(), cut="deep")


@pytest.mark.long
def test_every_label_is_guarded_or_public():
    noisy = lg.protect(esmm()[0], cut="shared", guard="sum-kl")
    with pytest.raises(ValueError, match=r"'bought', 'click' each have one.*public="):
        noisy.compile("adam", "binary_crossentropy")

    features, bought, clicked = click_log(500)
    model = lg.protect(esmm()[0], cut="shared", ids="example_id", key_file=fresh_key())
    model.compile("adam", "binary_crossentropy")
    assert fit(model, features, {"bought": bought, "click": clicked}).history["epsilon"] == [1]
    with pytest.raises(ValueError, match="ids= names 'example_id'"):
        fit(
            model,
            {name: features[name] for name in model.declared_inputs()},
            {"bought": bought, "click": clicked},
        )


def test_a_refusal_comes_again_at_each_attempt(key):
    features, bought, _ = click_log(500)
    model = lg.protect(deepfm()[0], cut=["vectors", "wide"], key_file=key)
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    for _ in range(2):
        with pytest.raises(ValueError, match="ids="):
            model.train_on_batch(features, bought)
