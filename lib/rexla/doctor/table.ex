defmodule Rexla.Doctor.Table do
  @moduledoc """
  A doctor's `:report` for people to read, as returned by `Rexla.Doctor.table/1`.

  It prints as `mix rexla.doctor` does, and Livebook shows it as a table.
  """

  @enforce_keys [:report]
  defstruct @enforce_keys

  @type t :: %__MODULE__{report: Rexla.Doctor.report()}

  defimpl String.Chars do
    def to_string(table), do: Rexla.Doctor.format(table.report)
  end

  defimpl Inspect do
    def inspect(table, _opts), do: Rexla.Format.inspected(@for, to_string(table))
  end
end
