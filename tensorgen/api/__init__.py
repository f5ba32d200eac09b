"""The classes that users call, `Loader` and `Samples`, and the start-up work behind them."""
