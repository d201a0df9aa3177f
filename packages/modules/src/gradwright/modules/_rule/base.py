"""`BackwardModule`, the base class of every rule."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._modes.dispatch import apply_rule
from .._runtime.backward import BackwardPass, PerCall, pass_of, running
from .._shared.torch_private import BUFFERS, PARAMETERS
from .mixin import behave_as_module
from .saves import declared, kept_by
from .state import HoldsState

Self = TypeVar("Self", bound="BackwardModule")


class BackwardModule(HoldsState, ABC):
    """A backward pass as an object: subclass it and define `backward`.

    Put it on a module with `attach`, `override` or `Layer.set_backward_function`, or mix it into
    a module class, which is then its own layer. Attributes that the rule lacks are looked up on
    the layer, so `self.weight` works. Inside `backward`, `self` shows the state of the call being
    differentiated, however often the layer has been called since.

    Args:
        layer: The layer, if it is known already. A mixin passes its arguments on to the next base.

    Attributes:
        inputs: In `backward`, the positional argument, or a list if there are several.
        outputs: In `backward`, what forward returned.
        kwargs: In `backward`, the keyword arguments.
        needs_input_grad: In `backward`, whether each positional argument needs a gradient.
        saves: What to keep for `backward`, out of `"inputs"`, `"outputs"` and `"vjp"`. By default,
            all three. Name fewer to save memory and time.
        linear: Whether `backward` is linear in its cotangents. If so, forward mode needs no `jvp`.
        needs_true_grad: Set it to False if `backward` sets every gradient itself. The graph of the
            layer's forward pass is then freed at once, and a gradient left unset is an error.
    """

    inputs = PerCall()
    outputs = PerCall()
    kwargs = PerCall()
    needs_input_grad = PerCall()
    saves: tuple[str, ...] | None = None
    linear: bool = False
    needs_true_grad: bool = True

    _link: Any = None  # the `Attachment`, if `attach` or `override` put the rule on its layer
    _kept: tuple[str, ...] = ()
    _shared: tuple[str, ...] = ()  # attributes that the copies made by `override` have in common
    _replaces: tuple[Any, ...] = ()  # the rules on functions that are off inside its layer
    _optional: bool = False  # whether its key in `override` may match nothing
    _disable_autograd_backward: bool = False
    _location: str = ""  # how errors name the layer, if its class is not enough
    _ready_made: bool = False  # whether `backward` is that of a class in `rules`
    _inputs_alike: bool = False  # whether that class maps each true gradient in one linear way
    _is_mixin: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._kept = kept_by(cls)
        cls._ready_made = getattr(cls.backward, "__module__", "").startswith(
            "gradwright.modules.rules"
        )
        speaker = next(b for b in cls.__mro__ if "linear" in vars(b) or "backward" in vars(b))
        if "linear" not in vars(speaker):  # the claim was made for another `backward`
            cls.linear = False
        if issubclass(cls, nn.Module):
            cls._is_mixin = True
            cls._layer = None
            behave_as_module(cls, (BackwardModule, HoldsState))

    def __init__(self, layer: Any = None, *args: Any, **kwargs: Any) -> None:
        bases = type(self).__mro__
        if not self._is_mixin:
            super().__init__(*args, **kwargs)
            self._layer = None
            if layer is not None:
                self.set_layer(layer)
        elif PARAMETERS not in vars(self) and layer is not None:
            super().__init__(layer, *args, **kwargs)  # type: ignore[call-arg]
        elif PARAMETERS not in vars(self) or bases.index(nn.Module) < bases.index(BackwardModule):
            super().__init__(*args, **kwargs)
        else:
            super().__init__()

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Override this, perhaps as a static method, to replace the layer's forward pass.

        `super().forward(...)` runs the layer's own.
        """
        if self._is_mixin:
            return super().forward(*inputs, **kwargs)  # type: ignore[misc]
        layer: Any = self._layer
        if layer is None:
            raise NotImplementedError(f"rule `{self._name()}` has neither a `forward` nor a layer")
        if self._link is not None:
            return self._link._beneath(layer)(*inputs, **kwargs)
        return getattr(layer, "_plain_forward", layer.forward)(*inputs, **kwargs)

    @abstractmethod
    def backward(self, *grad_outputs: Any) -> Any:
        """Given a cotangent per output, return a gradient or None per positional input.

        Give parameters their gradients with `set_grad_of`. Never change a cotangent in place.
        """

    def jvp(self, *tangents: Any) -> Any:
        """Optional: given a tangent per positional input, return one per output."""
        raise NotImplementedError(f"rule `{self._name()}` defines no `jvp`")

    def vjp(self, *grad_outputs: Any) -> Any:
        """In `backward`: the layer's true input gradients, for any cotangents.

        Returns:
            What `backward` would return to change nothing: a gradient for one positional input,
            or a tuple for several, with None where no gradient is needed.
        """
        return self._running("vjp").vjp(grad_outputs)

    def needs_grad(self, tensor: Tensor | None) -> bool:
        """In `backward`: whether this pass needs the gradient of a parameter or an argument."""
        found = self._running("needs_grad")
        index = None if tensor is None else found.index_of(tensor)
        return index is not None and found.needs(index)

    @staticmethod
    def set_grad_of(tensor: Tensor | None, grad: Tensor | None) -> Tensor | None:
        """Add `grad` to the gradient of `tensor`, firing its hooks.

        None and frozen tensors are ignored.
        In `backward`, the rule's node returns the gradient, so it goes wherever autograd would
        send it. Anywhere else it is added to `tensor.grad`.

        Returns:
            The gradient so far, or None if the tensor was ignored.

        Raises:
            RuntimeError: If the shape is wrong, or the tensor is not an input of the node.
        """
        if is_dynamo_compiling():
            raise RuntimeError("under torch.compile, call `set_grad_of` on `self`")
        if running.backward is not None:
            return running.backward.set_grad_of(tensor, grad)
        if tensor is None or grad is None or not tensor.requires_grad:
            return None
        torch.autograd.backward(tensor, grad, inputs=[tensor])
        return tensor.grad

    @property
    def layer(self) -> nn.Module | None:
        """The layer whose backward pass this is."""
        return self.get_layer()

    def get_layer(self) -> nn.Module | None:
        """Return the layer: `self` for a mixin, None if there is none yet."""
        return self if isinstance(self, nn.Module) else self._layer

    def set_layer(self: Self, layer: nn.Module | None) -> Self:
        """Bind the rule to `layer` and return it. Override this to make state that fits the layer.

        Raises:
            ValueError: On a mixin, on a second layer, and on something that is not a module.
        """
        if self._is_mixin:
            raise ValueError(f"`{self._name()}` is a module, so it is its own layer")
        if self._layer is not None:
            raise ValueError(
                f"rule `{self._name()}` already belongs to a `{type(self._layer).__name__}`; "
                "make one rule per layer"
            )
        if layer is not None and not isinstance(layer, nn.Module):
            raise ValueError(f"`layer` must be an nn.Module, got {type(layer).__name__}")
        if self._state is not None:
            self._publish(layer, self._state)
        self._layer = layer
        return self

    def has_forward(self) -> bool:
        """Whether the rule has a forward pass of its own."""
        return "forward" in self.__dict__ or type(self).forward is not BackwardModule.forward

    def auto_apply(self, *args: Any, to_apply: bool = True, **kwargs: Any) -> Any:
        """Run forward, with the rule in force unless `to_apply` is false."""
        if to_apply:
            return self._apply_rule(args, kwargs)
        return self._call_impl_forward(*args, **kwargs)

    def _apply_rule(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._disable_autograd_backward:
            return self._call_impl_forward(*args, **kwargs)
        return apply_rule(self, args, kwargs)

    def _call_impl_forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_mixin:
            return self._plain_forward(*args, **kwargs)
        return self.forward(*args, **kwargs)

    def _call_impl_backward(self, *grad_outputs: Any, **kwargs: Any) -> Any:
        return self.backward(*grad_outputs, **kwargs)

    def __call__(self, *grad_outputs: Any, **kwargs: Any) -> Any:
        """Run `backward`. A mixin is called as any module is."""
        return self._call_impl_backward(*grad_outputs, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_layer":  # a view makes the layer's view when it is first asked for
            views = getattr(self.__dict__.get("_pass"), "views", None)
            return None if views is None or views.call.layer is None else views.of(views.call.layer)
        if not name.startswith("__"):
            if BUFFERS in self.__dict__ and name in self.__dict__[BUFFERS]:
                return self.__dict__[BUFFERS][name]  # raises: a view's stale tensor
            if self._owns(name):
                return getattr(self._state, name)
            layer = self._layer
            if layer is not None and hasattr(layer, name):
                return getattr(layer, name)
        per_call = isinstance(vars(BackwardModule).get(name), PerCall)
        hint = "; it has a value only inside `backward`" if per_call else ""
        raise AttributeError(
            f"neither rule `{type(self).__name__}` nor its layer has an attribute {name!r}{hint}"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, (nn.Parameter, nn.Buffer)) or self._owns(name):
            self.__dict__.pop(name, None)
            setattr(self._own_state(), name, value)
        elif name == "saves":
            object.__setattr__(self, name, declared(value, f"rule `{self._name()}`"))
            object.__setattr__(self, "_kept", self.saves)
        else:
            object.__setattr__(self, name, value)

    def _name(self) -> str:
        return type(self).__name__

    def _is_attached(self) -> bool:
        """Whether `attach` or `override` placed it, which makes true gradients the default."""
        return self._link is not None

    def _acts_on(self, args: tuple[Any, ...]) -> bool:
        """For a rule on a function: whether a call with these arguments needs it."""
        return True

    def _has_jvp(self) -> bool:
        return type(self).jvp is not BackwardModule.jvp

    def _running(self, method: str) -> BackwardPass:
        found = pass_of(self)
        if found is None:
            raise RuntimeError(f"`{method}` of rule `{self._name()}` works only inside `backward`")
        return found

    def _operands(self) -> list[Any]:
        """The arguments that `backward` returns gradients for, as a list however many there are."""
        return self._running("inputs").operands()

    def _rule_in_force(self) -> "BackwardModule | None":
        own: BackwardModule | None = self.__dict__.get("_backward_module")
        return self if own is None else own

    def _unbind(self) -> None:
        """Undo `set_layer`."""
        self._withdraw()
        self._layer = None
        self.__dict__.pop("_link", None)
        self.__dict__.pop("_memo", None)
        self.__dict__.pop("_replaces", None)
