from martingale_trl.reporting.tables import plan_table  # noqa: F401
