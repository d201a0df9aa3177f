"""Ready-made backward rules, and the few forward layers that they need.

In the formulas, x is the layer's first input, y its output and g the cotangent of y.
"""

from ._adjust import ClipGradient, GradientReversal, ScaleGradient
from ._attribution import EpsilonLRP, GuidedBackprop
from ._feedback import FeedbackAlignment
from ._proxy import Proxy
from ._quantization import (
    ClippedStraightThrough,
    FakeQuantize,
    LearnedStepSize,
    RotationTrick,
    Round,
    Sign,
    StraightThrough,
)
from ._spiking import ATan, FastSigmoid, Sigmoid, Spike, Triangle

__all__ = [
    "ATan",
    "ClipGradient",
    "ClippedStraightThrough",
    "EpsilonLRP",
    "FakeQuantize",
    "FastSigmoid",
    "FeedbackAlignment",
    "GradientReversal",
    "GuidedBackprop",
    "LearnedStepSize",
    "Proxy",
    "RotationTrick",
    "Round",
    "ScaleGradient",
    "Sigmoid",
    "Sign",
    "Spike",
    "StraightThrough",
    "Triangle",
]
