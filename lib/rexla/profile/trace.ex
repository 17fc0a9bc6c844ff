defmodule Rexla.Profile.Trace do
  @moduledoc false
  # A profile in the Trace Event Format, with a complete event for each launch. The format's processes
  # are devices, and its threads are the Elixir processes that used them.

  alias Rexla.{Format, Profile}

  @spec encode(Profile.t()) :: iodata()
  def encode(%Profile{} = profile) do
    kernels = Map.new(profile.kernels, &{&1.position, {&1.client, fields(&1)}})

    launches =
      Enum.zip_with(profile.spans, profile.origins, fn {position, start, time}, origin ->
        {client, fields} = kernels[position]

        {{client, origin.process},
         fields |> named(origin.layers) |> Map.merge(%{ts: start, dur: time})}
      end)

    tracks = tracks(launches |> Enum.map(&elem(&1, 0)) |> Enum.uniq())

    names =
      for {{client, process}, track} <- tracks,
          {kind, name} <- [
            process_name: "#{Format.client(client)}, #{client.description}",
            thread_name: process
          ],
          do: Map.merge(track, %{ph: "M", name: kind, args: %{name: name}})

    events = for {track, event} <- launches, do: Map.merge(event, tracks[track])
    JSON.encode_to_iodata!(%{traceEvents: names ++ events, displayTimeUnit: "ns"})
  end

  defp tracks(pairs) do
    devices = pairs |> Enum.map(&elem(&1, 0)) |> Enum.uniq() |> Enum.with_index(1) |> Map.new()

    for {{client, _} = pair, thread} <- Enum.with_index(pairs, 1),
        into: %{},
        do: {pair, %{pid: devices[client], tid: thread}}
  end

  defp fields(kernel) do
    args =
      kernel
      |> Map.take([:bytes_read, :bytes_written, :flops])
      |> Map.put(:kernel, kernel.position)

    %{ph: "X", name: Profile.name(kernel), cat: kernel.skeleton, args: args}
  end

  defp named(event, []), do: event

  defp named(%{name: name, args: args} = event, layers),
    do: %{
      event
      | name: "#{Format.layers(layers)} (#{name})",
        args: Map.put(args, :layers, layers)
    }
end
