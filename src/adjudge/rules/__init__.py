"""Rule builders, the evaluator that converts answers to judgments, and result types."""
