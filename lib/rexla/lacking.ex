defmodule Rexla.Lacking do
  @moduledoc false
  # The refusals of what EXLA can do and Rexla cannot. Each says what to use instead.

  @spec mlir!(String.t()) :: no_return()
  def mlir!(name) do
    raise ArgumentError,
          "Rexla does not support #{name}, because it does not use MLIR. " <>
            "Rexla.explain/3 and Rexla.to_ptx/3 show what a function compiles to"
  end
end
