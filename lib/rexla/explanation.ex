defmodule Rexla.Explanation do
  @moduledoc """
  What a function compiles to, as returned by `Rexla.explain/3`. It prints as a table of kernels,
  and Livebook draws it as [a diagram](livebook.md#the-diagram-of-a-function).

    * `:kernels` - the distinct kernels, each a `t:kernel/0`
    * `:regions` - the loops that run as [one piece of code](regions.md), with their `:ops` and
      `:text`. The kernels inside them are listed under `:kernels` too
    * `:launches` - the launches of all kernels. One inside a loop counts once
    * `:peak_bytes` - the most memory that a run holds at once, beyond its arguments and constants
    * `:recomputed` - how many of the launches [compute a value again](tuning.md#training-in-less-memory),
      to lower that peak
    * `:bytes_copied_in_loops` - what updates copy in each later iteration of the loops, because they
      cannot write in place
    * `:transfers` - on a [mesh](sharding.md), the collectives, each a `t:transfer/0`. All figures are
      then those of one device
    * `:output_shardings` - on a mesh, the function's result with each tensor's sharding in its place

  The names of skeletons and ops and the form of the text are for people, and may change.
  Other fields are private.

  ## Examples

      iex> dense = fn x, w -> Nx.tanh(Nx.dot(x, w)) end
      iex> args = [Nx.template({32, 64}, :f32), Nx.template({64, 16}, :f32)]
      iex> [kernel] = Rexla.explain(dense, args).kernels
      iex> {kernel.skeleton, kernel.ops, kernel.results}
      {"contract", ["dot", "tanh"], [{{:f, 32}, {32, 16}}]}

  """

  alias Rexla.{Client, Executable, Format, Layers, Native, Program}
  alias Rexla.Explanation.Transfers

  @enforce_keys [:kernels, :regions, :launches, :peak_bytes, :recomputed, :bytes_copied_in_loops]
  defstruct @enforce_keys ++ [:plan, :output_shardings, transfers: []]

  @typedoc """
  A kernel, or a routine: a sort, a factorization or the like that the device has code for.

    * `:skeleton` - its loop structure, `"routine"`, or `"custom"` for [your own code](custom-kernels.md)
    * `:ops` - the ops that were fused into it
    * `:layers` - the [Axon layers](profiling.md#layers) that those came from, over all its launches
    * `:results` - the type and shape of what it writes. Shapes with the same layout share a kernel,
      and these are those of one launch
    * `:launches` and `:launches_in_loops` - the places that launch it, and those inside loops
    * `:bytes_read`, `:bytes_written` and `:flops` - of one launch. A routine's `:flops` are nominal
    * `:text` - its body
  """
  @type kernel :: %{
          skeleton: String.t(),
          ops: [String.t()],
          layers: [String.t()],
          results: [Executable.spec()],
          launches: non_neg_integer(),
          launches_in_loops: non_neg_integer(),
          bytes_read: non_neg_integer(),
          bytes_written: non_neg_integer(),
          flops: non_neg_integer(),
          text: String.t()
        }

  @typedoc """
  A collective among the devices along some `:axes` of the mesh.

    * `:collective` - `"all-gather"`, `"all-to-all"`, `"all-reduce"` or `"reduce-scatter"`. Among three
      devices or more, an all-reduce is mostly a reduce-scatter and then an all-gather
    * `:bytes` - what each device receives from the others, and sends to them
    * `:results` - the type and shape of what arrives, which has a row from each device
    * `:in_loop` - whether it is inside a loop, and so happens in each iteration
    * `:in_branch` - whether it is inside a branch, and so happens only if that is taken
  """
  @type transfer :: %{
          collective: String.t(),
          axes: [non_neg_integer()],
          bytes: non_neg_integer(),
          results: [Executable.spec()],
          in_loop: boolean(),
          in_branch: boolean()
        }
  @type t :: %__MODULE__{
          kernels: [kernel()],
          regions: [kernel()],
          launches: non_neg_integer(),
          peak_bytes: non_neg_integer(),
          recomputed: non_neg_integer(),
          bytes_copied_in_loops: non_neg_integer(),
          transfers: [transfer()],
          output_shardings: Rexla.Sharding.t(),
          plan: term()
        }

  @doc false
  @spec new(Program.t(), Client.t()) :: t()
  def new(program, client) do
    source = {program.graphs, program.memory_budget}
    build(Native.ok!(Native.explain(client.ref, source)), program.layers)
  end

  @doc false
  @spec of(Executable.t()) :: t()
  def of(executable),
    do: build(Native.ok!(Native.explain_compiled(executable.ref)), executable.layers)

  defp build({kernels, peak_bytes, copied, recomputed, plan}, layers) do
    {types, names} = {Map.new(plan.results), Layers.unpack(layers)}
    {origins, plan} = Map.pop!(plan, :origins)
    named = for {slot, origin} <- origins, name = names[origin], uniq: true, do: {slot, name}
    plan = Map.put(plan, :layers, Enum.group_by(named, &elem(&1, 0), &elem(&1, 1)))
    launches = for block <- plan.blocks, {:launch, at, _, slots} <- block, do: {at, slots}
    written = Enum.group_by(launches, &elem(&1, 0), &elem(&1, 1))

    kernels =
      Enum.with_index(kernels, fn kernel, position ->
        each = Map.get(written, position, [[]])

        Map.merge(kernel, %{
          results: Enum.map(hd(each), &types[&1]),
          layers: each |> Enum.flat_map(&Map.get(plan.layers, List.last(&1), [])) |> Enum.uniq()
        })
      end)

    {regions, kernels} = Enum.split_with(kernels, &(&1.skeleton == "region"))

    %__MODULE__{
      kernels: kernels,
      regions: regions,
      launches: Enum.sum_by(kernels, & &1.launches),
      peak_bytes: peak_bytes,
      recomputed: recomputed,
      bytes_copied_in_loops: copied,
      plan: plan
    }
  end

  @doc false
  @spec text(t(), non_neg_integer() | :infinity) :: String.t()
  def text(explanation, limit) do
    tables = [kernels(explanation), Transfers.table(explanation.transfers)]
    shown = for [heading | [_ | _] = lines] <- tables, do: [heading | Format.first(lines, limit)]
    Enum.join([summary(explanation) | Enum.concat(shown)], "\n")
  end

  defp kernels(explanation) do
    layers? = Enum.any?(explanation.kernels, &(&1.layers != []))
    rows = Enum.with_index(explanation.kernels, &row/2)
    rows = [~w(# kernel launches result reads writes layers ops) | rows]
    rows = if layers?, do: rows, else: Enum.map(rows, &List.delete_at(&1, -2))
    Format.table(rows, ~w(right left right left right right left left)a)
  end

  defp summary(%{bytes_copied_in_loops: copied, regions: regions} = explanation) do
    repeats = explanation.recomputed

    "#{Format.plural(length(explanation.kernels), "kernel")}, " <>
      "#{Format.plural(explanation.launches, "launch")}, " <>
      if(regions == [], do: "", else: "#{Format.plural(length(regions), "region")}, ") <>
      "peak #{Format.bytes(explanation.peak_bytes)}" <>
      if(repeats > 0, do: " with #{Format.plural(repeats, "launch")} repeated", else: "") <>
      if(copied > 0, do: ", loops copy #{Format.bytes(copied)} an iteration", else: "") <>
      received(explanation.transfers)
  end

  defp received([]), do: ""

  defp received(transfers) do
    ", #{Format.plural(length(transfers), "transfer")} of " <>
      "#{Format.bytes(Enum.sum_by(transfers, & &1.bytes))} to each device"
  end

  defp row(kernel, position) do
    [position, kernel.skeleton, kernel.launches, Format.tensors(kernel.results)] ++
      Enum.map([kernel.bytes_read, kernel.bytes_written], &Format.bytes/1) ++
      [Format.layers(kernel.layers), Enum.join(kernel.ops, ", ")]
  end

  defimpl String.Chars do
    def to_string(explanation), do: @for.text(explanation, :infinity)
  end

  defimpl Inspect do
    def inspect(explanation, opts), do: Format.inspected(@for, @for.text(explanation, opts.limit))
  end
end
