defmodule Rexla.Explanation.Transfers do
  @moduledoc false
  # The collectives of a function on a mesh. In its plan they are host calls.

  alias Rexla.{Buffer, Explanation, Format, Native}
  alias Rexla.Sharding.Spec

  @doc "Marks the collectives in the plan of a partition, and lists them in the order of its text."
  @spec add(Explanation.t(), reference(), tuple()) :: Explanation.t()
  def add(%Explanation{plan: plan} = explanation, partition, mesh) do
    collectives = Map.new(Native.ok!(Native.mesh_collectives(partition)), &{elem(&1, 0), &1})
    blocks = for block <- plan.blocks, do: Enum.map(block, &mark(&1, collectives, mesh))

    transfers =
      list(List.last(blocks), List.to_tuple(blocks), %{in_loop: false, in_branch: false})

    %{explanation | plan: %{plan | blocks: blocks}, transfers: transfers}
  end

  @doc "A heading, and a line for each transfer."
  @spec table([Explanation.transfer()]) :: [String.t()]
  def table(transfers) do
    rows =
      Enum.with_index(transfers, fn transfer, position ->
        [
          position,
          transfer.collective,
          Enum.join(transfer.axes, ", "),
          Format.bytes(transfer.bytes)
        ] ++
          [inside(transfer), Format.tensors(transfer.results)]
      end)

    heading = ["#", "transfer", "mesh axes", "received", "inside", "result"]
    Format.table([heading | rows], ~w(right left left right left left)a)
  end

  # A result has a row from each device of the group, of which one is the device's own.
  defp mark({:host_call, id, args, results}, collectives, mesh)
       when is_map_key(collectives, id) do
    {^id, name, axes} = collectives[id]
    {count, specs} = {Spec.count(mesh, axes), Enum.map(results, &elem(&1, 1))}
    bytes = div(Enum.sum_by(specs, &Buffer.bytes/1), count) * (count - 1)
    {:collective, %{collective: name, axes: axes, bytes: bytes, results: specs}, args, results}
  end

  defp mark(step, _collectives, _mesh), do: step

  defp inside(%{in_loop: true, in_branch: true}), do: "a loop and a branch"
  defp inside(%{in_loop: true}), do: "a loop"
  defp inside(%{in_branch: true}), do: "a branch"
  defp inside(_transfer), do: "-"

  defp list(steps, blocks, place) do
    inner = fn ids, key ->
      Enum.flat_map(ids, &list(elem(blocks, &1), blocks, %{place | key => true}))
    end

    Enum.flat_map(steps, fn
      {:collective, transfer, _args, _results} -> [Map.merge(transfer, place)]
      {:while, test, _flag, body} -> inner.([test, body], :in_loop)
      {:repeat, _iterations, body} -> inner.([body], :in_loop)
      {:cond, _flag, yes, no} -> inner.([yes, no], :in_branch)
      _other -> []
    end)
  end
end
