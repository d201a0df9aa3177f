"""From a graph and its objectives to the Jacobian's rows."""
