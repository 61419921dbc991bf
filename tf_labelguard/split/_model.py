"""A Keras model of two halves and a guard: how it is put together, called and saved."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard._base import _checks, _compat
from tf_labelguard._base._saving import read_format, register, require_tensorflow, with_format
from tf_labelguard.guards._guard import Guard, refuse_keras_2_call
from tf_labelguard.guards._tensors import without_gradient
from tf_labelguard.privacy._statement import PrivacyStatement
from tf_labelguard.split._bad_batches import NanCheck
from tf_labelguard.split._features import FeatureOwners
from tf_labelguard.split._graph import as_names, input_like, listed
from tf_labelguard.split._label_side import LabelSide, WeightKind, make_guard
from tf_labelguard.split._partner_side import PartnerSide
from tf_labelguard.split._sharing import note_clean_start, note_guarded, require_no_shared_layer
from tf_labelguard.split._trainer import SplitTrainer

_NO_GRADIENT = (
    "A gradient through a SplitModel's call would reach the partner with no guard. Train with fit, "
    "train_on_batch or train_step, or give lg.ActiveParty the model."
)
_MODEL_OPTIONS = ("name", "dtype", "trainable")

Names = str | Sequence[str]


@register
class SplitModel(SplitTrainer):
    """A Keras model made of the partner's half, a guard and your head. Train it with `compile` and `fit`.

    `lg.protect` makes one from a whole model. Use this class directly if your model is subclassed.

    Args:
        partner: From the partner's features to the cut: one tensor, a list or a dict.
        head: From the cut to the predictions. With inputs of your own it takes `[*cut, *own]`.
        guard: A name from `lg.guards.names()` with its strength, or a guard.
        ids, users: The entries of the features dict that name each example, and its user. With `users` the
            guarantee is for all of a user's labels. Only training needs them.
        looks: The entry that says, for each row, how often its label was looked at before. It must follow
            a schedule that no label enters. Each look is drawn and charged anew.
        groups: The entries by which pooled labels count. By default, some of the partner's inputs.
        public: Outputs whose labels the partner has already, such as clicks. They cost no epsilon.
        sample_weights: Under a proof, whether the partner knows the rows' weights. "public" ones shape its
            gradient too, and a row of weight 0 needs no label. Only the head uses "private" ones.
        partner_inputs, own_inputs: The entries of the features dict that each half takes. A Functional half
            names its own. By default a subclassed partner gets all entries that are not yours.
        partner_pretrained: The partner's half was trained before, and not on these labels.
        shadow_inputs: Those of your own inputs that may shape the partner's gradient under a proof.
        shadow: A second, untrained head, if `head` cannot be copied.
        input_names: The features' order, if they come as a list. By default the partner's are first.
        **options: For the guard, such as `key_file`.

    Attributes:
        partner, head: The halves. The head learns true labels, so keep it from the partner.
        guard: The guard object.

    Example:
        partner = keras.Sequential([keras.Input([4], name="x"), keras.layers.Dense(8, "relu")])
        head = keras.Sequential([keras.Input([8]), keras.layers.Dense(1)])
        model = lg.SplitModel(partner, head, guard="label-dp:1", ids="id", key_file="labels.key")
        assert model.partner_inputs == ["x"]
        print(model.cut_specs)
    """

    def __init__(
        self,
        partner: keras.layers.Layer,
        head: keras.layers.Layer,
        *,
        guard: str | Guard = "label-dp:1",
        ids: str | None = None,
        users: str | None = None,
        looks: str | None = None,
        groups: Names | None = None,
        public: Names = (),
        sample_weights: WeightKind | None = None,
        partner_inputs: Names | None = None,
        own_inputs: Names | None = None,
        partner_pretrained: bool = False,
        shadow_inputs: Names = (),
        shadow: keras.layers.Layer | None = None,
        input_names: Names | Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        require_tensorflow()
        super().__init__(
            autocast=False, **{name: options.pop(name) for name in _MODEL_OPTIONS if name in options}
        )
        _compat.accept_any_inputs(self)
        for role, half in (("partner", partner), ("head", head)):
            if not isinstance(half, keras.layers.Layer):
                raise ValueError(
                    f"{role} must be a Keras 3 layer or model, but is a {_checks.kind_of(half)}."
                )
        _checks.not_keras_2(shadow=shadow)
        require_no_shared_layer(partner, head)
        self.partner, self.head, self.guard = partner, head, make_guard(guard, options)
        if getattr(self.guard, "head", None) not in (None, head):
            raise ValueError("This guard wraps another head. Make it with none: lg.LabelDP(epsilon=1).")
        if hasattr(head, "output_names"):
            self.output_names = list(head.output_names)

        lists = {"groups": groups, "public": public, "shadow_inputs": shadow_inputs}
        lists |= {"partner_inputs": partner_inputs, "own_inputs": own_inputs}
        named: dict[str, Any] = {key: None if v is None else as_names(v) for key, v in lists.items()}
        row_names = {"ids": ids, "users": users, "looks": looks, "groups": named["groups"]}
        flags = {"sample_weights": sample_weights, "partner_pretrained": partner_pretrained}
        self._settings = MappingProxyType({**named, **row_names, **flags, "input_names": input_names})
        theirs, own = PartnerSide(partner, named["partner_inputs"]), named["own_inputs"] or []
        self._side = LabelSide(
            head, self.guard, own, named["shadow_inputs"] or [], named["public"], shadow, sample_weights
        )
        row_names = {role: name for role, name in row_names.items() if name is not None}
        self._owners = FeatureOwners(theirs, self._side, row_names, keras.tree.flatten(input_names or []))
        self._nan_check = NanCheck(self._through_halves)
        note_guarded(self)
        self._require_untrained_partner(is_new=True)
        if theirs.graph is not None and (self._side.graph is not None or not own):
            self._connect(dict(zip(theirs.names or (), theirs.graph.inputs, strict=True)))

    @property
    def cut_specs(self) -> dict[str, tf.TensorSpec]:
        """Each tensor that crosses the cut, in the order of the partner's outputs."""
        return dict(self.label_side().cut_specs)

    @property
    def partner_inputs(self) -> list[str]:
        """The names of the features that the partner's half reads."""
        return list(self._owners.for_partner(self.declared_inputs()))

    @property
    def own_inputs(self) -> list[str]:
        """The names of the features that the head reads beside the cut."""
        return list(self._side.own_inputs)

    def declared_inputs(self) -> dict[str, Any]:
        """The inputs that a prediction reads, by name."""
        self.label_side()
        return dict(self._owners.declared)

    @property
    def input(self) -> Any:
        """The symbolic inputs, in the structure of the user's own model."""
        if self._owners.users_inputs is not None:
            return self._owners.users_inputs
        declared, names = self.declared_inputs(), self._settings["input_names"]
        if names is None or len(declared) < len(
            self._owners.order
        ):  # An input that nothing reads is not stored.
            return declared
        return keras.tree.map_structure(declared.__getitem__, names)

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        return list(keras.tree.flatten(self.input))

    @property
    def input_shape(self) -> Any:
        return keras.tree.map_structure(lambda x: x.shape, self.input)

    @property
    def outputs(self) -> list[keras.KerasTensor]:
        return list(keras.tree.flatten(self.output))

    @property
    def output_shape(self) -> Any:
        return keras.tree.map_structure(lambda x: x.shape, self.output)

    @functools.cached_property
    def output(self) -> Any:
        """A model that is built on it cannot train the partner's half."""
        return self(self.input)

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.layers.Layer:
        """Also finds the layers of both halves."""
        if name is None or index is not None:
            return super().get_layer(name, index)
        halves = (self.partner, self.head)
        layers = [*(layer for half in halves for layer in getattr(half, "layers", ())), *self.layers]
        for layer in sorted(layers, key=lambda each: isinstance(each, keras.layers.InputLayer)):
            if layer.name == name:
                return layer
        raise ValueError(f"No such layer: {name!r}. The layers are {listed(layer.name for layer in layers)}.")

    def export(self, filepath: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.export`. It holds both halves, and nothing of the guard."""
        inputs = keras.tree.map_structure(lambda x: input_like(x, x.name), self.input)
        plain = keras.Model(inputs, self._through_halves(self._features(inputs)), name=self.name)
        plain.export(filepath, *args, **kwargs)

    def label_side(self) -> LabelSide:
        """The step that `lg.ActiveParty` takes for this model."""
        if not self._side.cut_specs:
            raise ValueError("This model has not seen its inputs yet. Call it once on a batch.")
        return self._side

    def partner_side(self) -> PartnerSide:
        """The step that `lg.PassiveParty` takes for this model."""
        return self._owners.partner

    def privacy_statement(self, *, positive_rate: float | None = None) -> PrivacyStatement:
        """What the partner can have learnt so far, and the assumptions that this rests on."""
        return self.guard.privacy_statement(positive_rate=positive_rate)

    def shareable(self) -> keras.Model:
        """The partner's half with the shadow head: a model that the partner may keep, at no further cost.

        It shares its layers with this model, and takes the partner's inputs and any `shadow_inputs`.
        """
        declared, shown = self.declared_inputs(), self._side.shadow_inputs
        if (shadow := self.guard.shareable_head) is None:
            raise ValueError(
                "Only a guard with a proof has a model that the partner may keep. This one's head has learnt "
                'true labels. Use guard="label-dp:1".'
            )
        inputs = {name: input_like(declared[name], name) for name in (*self.partner_inputs, *shown)}
        cut = self._side.received(self.partner(self._partners_argument(inputs)))
        outputs = shadow([*cut, *(inputs[name] for name in shown)])
        model = keras.Model(keras.tree.flatten(list(inputs.values())), outputs, name="shareable")
        if hasattr(self, "output_names"):
            model.output_names = list(self.output_names)
        # The positive rate comes from true labels, so it stays here.
        model.privacy_statement = lambda: replace(self.privacy_statement(), positive_rate=None)
        return model

    def _connect(self, features: Mapping[str, Any]) -> None:
        """Builds both halves and the guard, once the inputs' shapes and types are known."""
        owners, side = self._owners, self._side
        with tf.init_scope():
            theirs = {name: input_like(x, name) for name, x in owners.for_partner(features).items()}
            cut = self.partner(self._partners_argument(theirs))
            side.wire(cut)
            theirs = owners.for_partner(theirs)  # Now that our own inputs are known.
            if both := [name for name in side.own_inputs if name in theirs]:
                raise ValueError(
                    f"There is a route around the cut: the head reads the partner's input {listed(both)}. If "
                    "you hold that feature too, give your copy another name."
                )
            hidden = set(side.own_inputs) - set(side.shadow_inputs)
            if shown := [name for name in owners.row_names.get("groups", ()) if name in hidden]:
                raise ValueError(
                    f"groups names your own input {listed(shown)}, which the partner could read from its "
                    "gradient. Use the partner's columns, or allow that with shadow_inputs=."
                )
            inputs = theirs | side.connect(cut, features, list(theirs), list(owners.row_names))
            require_no_shared_layer(self.partner, self.head)
        owners.declared = {name: inputs[name] for name in owners.order or inputs if name in inputs}
        for half in (self.partner, self.head):  # So that a party with one half knows the cut.
            object.__setattr__(half, "cut_specs", MappingProxyType(side.cut_specs))
        if self.guard.has_proof:
            note_clean_start(self.partner.weights)
        self.built = True

    def _features(self, x: Any) -> dict[str, Any]:
        if not self._side.cut_specs:
            self._connect(self._owners.by_name(x))
        return self._owners.for_model(x)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        refuse_keras_2_call(self, inputs)
        return super().__call__(self._features(inputs), *args, **kwargs)

    def call(self, inputs: Any, training: bool = False) -> Any:
        return self._through_halves(self._features(inputs), training, stops_gradient=self.guard.enabled)

    def _through_halves(
        self, features: Mapping[str, Any], training: bool = False, stops_gradient: bool = False
    ) -> Any:
        cut = self.partner(self._partners_argument(features), training=training)
        if stops_gradient:
            cut = without_gradient(cut, _NO_GRADIENT)
        return self._side.predict(cut, features, training)

    def get_config(self) -> dict[str, Any]:
        parts = {"partner": self.partner, "head": self.head, "guard": self.guard, "shadow": self._side.shadow}
        serialised = {name: keras.saving.serialize_keras_object(part) for name, part in parts.items()}
        own = {"name": self.name, "trainable": self.trainable, "dtype": self.dtype_policy.name}
        return with_format({**serialised, **self._settings, **own})

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "SplitModel":
        config = read_format(config)
        for name in ("partner", "head", "guard", "shadow"):
            config[name] = keras.saving.deserialize_keras_object(config[name], custom_objects)
        if config.pop("trainable") is False:
            config["trainable"] = False
        return cls(**config)

    def get_build_config(self) -> dict[str, Any]:
        def described(x: Any) -> dict[str, Any]:
            return {"shape": list(x.shape[1:]), "dtype": x.dtype}

        declared = self._owners.declared
        return {"inputs": {name: [*map(described, keras.tree.flatten(declared[name]))] for name in declared}}

    def build_from_config(self, config: dict[str, Any]) -> None:
        if config["inputs"] and not self._side.cut_specs:
            inputs = {
                name: [keras.Input(**each) for each in parts] for name, parts in config["inputs"].items()
            }
            self._connect({name: parts if len(parts) > 1 else parts[0] for name, parts in inputs.items()})
