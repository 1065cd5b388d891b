from .compare_splits import SplitComparison as SplitComparison
