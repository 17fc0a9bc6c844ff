defmodule Rexla.Kino.Kernels do
  @moduledoc false
  # How a kernel looks wherever it is listed: its number and skeleton in the skeleton's colour, and
  # its ops, which open to its body.

  alias Rexla.{Explanation, Format}
  alias Rexla.Kino.HTML

  # A body can have hundreds of lines, so a long list would make a page of megabytes.
  @max_listed 100

  @spec chip(map(), non_neg_integer()) :: HTML.t()
  def chip(kernel, position),
    do: {:span, [class: "chip #{kernel.skeleton}"], "#{kernel.skeleton} ##{position}"}

  @spec ops(map()) :: String.t()
  def ops(%{ops: []}), do: "copy"
  def ops(kernel), do: Enum.join(kernel.ops, ", ")

  @spec layers([String.t()]) :: HTML.t()
  def layers([]), do: nil

  def layers(names),
    do: {:span, [class: "layers", title: Enum.join(names, ", ")], Format.layers(names)}

  @doc """
  A table of kernels that have a `:position`, the most important first. Each of `columns` is a
  heading, a class and a function that gives a kernel's cell.
  """
  @spec table([map()], [{String.t(), String.t(), (map() -> HTML.t())}]) :: HTML.t()
  def table(kernels, columns) do
    columns =
      [
        {"kernel", "", &chip(&1, &1.position)},
        {"ops", "wide",
         &{:details, [], [{:summary, [], [layers(&1.layers), ops(&1)]}, {:pre, [], &1.text}]}},
        {"result", "shape", &Format.tensors(&1.results)}
      ] ++ columns

    {shown, more} = HTML.first(kernels, @max_listed, "kernels")
    rows = for kernel <- shown, do: for({_, _, cell} <- columns, do: cell.(kernel))
    [HTML.table(for({heading, class, _} <- columns, do: {heading, class}), rows), more]
  end

  @spec traffic(Explanation.kernel()) :: non_neg_integer()
  def traffic(kernel), do: kernel.bytes_read + kernel.bytes_written
end
