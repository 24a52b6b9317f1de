"""A run's folder, and the stages that record what is finished."""
