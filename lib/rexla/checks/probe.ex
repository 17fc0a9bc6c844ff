defmodule Rexla.Checks.Probe do
  @moduledoc false
  # One test of one op, the same for eager and compiled code. On the device it is a tensor of flags,
  # which is reduced to the position of the first. Only when there is one does the host read anything
  # else: the elements of the `shown` tensors, for the message.

  alias Rexla.Checks.{Bounds, Flags, Floats, Report}
  alias Rexla.Value

  @enforce_keys [:flags, :shown, :report]
  defstruct @enforce_keys

  @type t :: %__MODULE__{flags: Value.t(), shown: [Value.t()], report: Report.t()}

  @typedoc """
  An op that has been written. `:op` is its name or its `Nx.Block`, and `:args` are as in
  `Rexla.Lowering`. `:kept` flags the elements of the result that the program may use, if not all.
  """
  @type site :: %{
          op: atom() | struct(),
          args: [term()],
          results: [Value.t()],
          kept: Value.t() | nil
        }

  @doc "Whether any op of this name, or any such block, could fail the checks."
  @spec concerns?(Rexla.Checks.t(), atom() | struct()) :: boolean()
  def concerns?(checks, op), do: Enum.any?(checks, &module(&1).concerns?(op))

  @spec all(Rexla.Checks.t(), site()) :: [t()]
  def all(checks, %{op: op, args: args} = site) do
    operands = for %Value{} = value <- args, do: Value.spec(value)

    for check <- checks,
        module(check).concerns?(op),
        {flags, shown, fault} <- module(check).tests(site) do
      report = %Report{op: name(op), operands: operands, shape: flags.shape, fault: fault}
      %__MODULE__{flags: flags, shown: shown, report: report}
    end
  end

  @doc "The row-major position of the first flag, or the number of flags if none is set."
  @spec position(t()) :: Value.t()
  def position(%{flags: flags}), do: Flags.first(flags)

  defp module(:nan), do: Floats
  defp module(:bounds), do: Bounds

  defp name(%Rexla.Lowering.Block.UnflushedSVD{}), do: :svd

  defp name(%module{}),
    do: module |> Module.split() |> List.last() |> Macro.underscore() |> String.to_atom()

  defp name(op), do: op
end
