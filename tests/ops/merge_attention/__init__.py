"""The merge of attention over disjoint keys."""
