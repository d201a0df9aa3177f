"""Where the classes and functions that earlier releases pickled are now."""

MOVED = [
    ("_attach", "_placing.attach", "Attachment attach"),
    ("_attention", "_placing.attention", "ProjectingForward"),
    ("_basic_rules", "_rule.basic", "BackwardFunction BackwardIdentity BackwardUsingForward"),
    ("_bypass", "_placing.bypass", "BypassCheck"),
    ("_functions", "_functions.calls", "FunctionRules Operation _RuledScope _swapped"),
    ("_layer", "_placing.layer", "Layer"),
    ("_rule", "_rule.base", "BackwardModule"),
    ("_rule", "_rule.state", "RuleState"),
    ("_rule_state", "_rule.state", "RuleState"),
]
