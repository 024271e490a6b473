"""The experiments of the data-loader landscape study (arXiv 2209.13705), with tuning added."""
