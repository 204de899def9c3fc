"""The kernel that runs all steps of a recurrent layer."""
