defmodule Rexla.Profile.Trace do
  @moduledoc false
  # A profile in the Trace Event Format: one track, with a complete event for each launch.

  alias Rexla.Profile

  @track %{pid: 1, tid: 1}

  @spec encode(Profile.t()) :: iodata()
  def encode(%Profile{client: client} = profile) do
    kernels = Map.new(profile.kernels, &{&1.position, fields(&1)})

    names =
      for {kind, name} <- [process_name: "Rexla", thread_name: client.description],
          do: Map.merge(@track, %{ph: "M", name: kind, args: %{name: name}})

    launches =
      for {position, start, time} <- profile.spans,
          do: Map.merge(kernels[position], %{ts: start, dur: time})

    JSON.encode_to_iodata!(%{traceEvents: names ++ launches, displayTimeUnit: "ns"})
  end

  defp fields(kernel) do
    args =
      kernel
      |> Map.take([:bytes_read, :bytes_written, :flops])
      |> Map.put(:kernel, kernel.position)

    Map.merge(@track, %{ph: "X", name: Profile.name(kernel), cat: kernel.skeleton, args: args})
  end
end
