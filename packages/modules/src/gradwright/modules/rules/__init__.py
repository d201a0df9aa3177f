"""Ready-made backward rules, and the few forward layers that they need.

In the formulas, x is the layer's first input, y its output and g the cotangent of y. It makes no
difference whether an input is passed by position or by keyword. Inputs that a formula does not
mention get their true gradients.
"""

from ._adjust import ClipGradient, GradientReversal, ScaleGradient
from ._attention_lrp import IdentityLRP, NormalizationLRP, UniformLRP
from ._attribution import EpsilonLRP, GuidedBackprop
from ._convolutional_lrp import GammaLRP, ZBoxLRP, ZPlusLRP
from ._feedback import FeedbackAlignment
from ._mappings import transformer_lrp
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
from ._resnet_mapping import resnet_lrp
from ._spiking import ATan, FastSigmoid, Sigmoid, Spike, Triangle

__all__ = [
    "ATan",
    "ClipGradient",
    "ClippedStraightThrough",
    "EpsilonLRP",
    "FakeQuantize",
    "FastSigmoid",
    "FeedbackAlignment",
    "GammaLRP",
    "GradientReversal",
    "GuidedBackprop",
    "IdentityLRP",
    "LearnedStepSize",
    "NormalizationLRP",
    "Proxy",
    "RotationTrick",
    "Round",
    "ScaleGradient",
    "Sigmoid",
    "Sign",
    "Spike",
    "StraightThrough",
    "Triangle",
    "UniformLRP",
    "ZBoxLRP",
    "ZPlusLRP",
    "resnet_lrp",
    "transformer_lrp",
]
