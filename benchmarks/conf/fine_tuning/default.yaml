# @package _global_
# No overrides, so the recipe is selected automatically.
