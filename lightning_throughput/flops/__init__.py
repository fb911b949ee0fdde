"""FLOPs without a formula: operator prices, the observer and the cost model."""
