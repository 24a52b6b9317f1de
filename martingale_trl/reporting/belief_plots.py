from martingale_trl.reporting.plots import save_update_plot, update_figure  # noqa: F401
