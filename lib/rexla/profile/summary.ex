defmodule Rexla.Profile.Summary do
  @moduledoc false
  # Makes a profile of what was recorded. A kernel that several programs share is listed once, and the
  # first program's kernels keep their positions.

  alias Rexla.{Client, Explanation, Profile, Recording}

  @spec profile(Recording.contents(), float()) :: Profile.t()
  def profile(contents, time) do
    {programs, _known} = Enum.map_reduce(contents.programs, {%{}, 0}, &number/2)
    programs = Map.new(programs)

    sites =
      for {{program, position, slot} = site, runs, time} <- Enum.sort(contents.totals) do
        {kernels, layers} = programs[program]

        {site,
         %{kernel: elem(kernels, position), layers: layers[slot] || [], runs: runs, time: time}}
      end

    kernels = sites |> ranked(& &1.kernel.position) |> Enum.map(&kernel/1)

    layers =
      for {[%{layers: [_ | _] = names} | _], sums} <- ranked(sites, & &1.layers),
          do: Map.put(sums, :names, names)

    sites = Map.new(sites)

    {spans, origins} =
      Enum.unzip(
        for {site, process, start, time} <- contents.spans do
          %{kernel: kernel, layers: layers} = sites[site]

          {{kernel.position, start, time},
           %{layers: layers, process: contents.processes[process]}}
        end
      )

    %Profile{
      client: busiest(kernels, contents.programs),
      time: time,
      kernel_time: Enum.sum_by(kernels, & &1.time) / 1,
      kernels: kernels,
      layers: layers,
      spans: spans,
      origins: origins
    }
  end

  # Gives each kernel of a program its position in the profile.
  defp number({program, %{client: client} = executable}, {known, count}) do
    %{kernels: kernels, regions: regions, plan: plan} = Explanation.of(executable)
    identity = &{client.ref, &1.ops, &1.text}

    {kernels, count} =
      Enum.map_reduce(kernels ++ regions, count, fn kernel, count ->
        position = Map.get(known, identity.(kernel), count)
        {Map.merge(kernel, %{position: position, client: client}), max(count, position + 1)}
      end)

    known = Enum.into(kernels, known, &{identity.(&1), &1.position})
    {{program, {List.to_tuple(kernels), plan.layers}}, {known, count}}
  end

  # The sites in groups, each with its sums, the slowest first.
  defp ranked(sites, key) do
    sites
    |> Enum.group_by(&key.(elem(&1, 1)), &elem(&1, 1))
    |> Enum.map(fn {_, group} ->
      {group, %{runs: Enum.sum_by(group, & &1.runs), time: Enum.sum_by(group, & &1.time)}}
    end)
    |> Enum.sort_by(&elem(&1, 1).time, :desc)
  end

  defp kernel({[%{kernel: kernel} | _] = sites, %{runs: runs, time: time}}) do
    billions_a_second = &if(time > 0, do: &1 * runs / time / 1000, else: 0.0)

    Map.merge(kernel, %{
      layers: sites |> Enum.flat_map(& &1.layers) |> Enum.uniq(),
      runs: runs,
      time: time,
      gb_per_s: billions_a_second.(kernel.bytes_read + kernel.bytes_written),
      gflop_per_s: billions_a_second.(kernel.flops)
    })
  end

  defp busiest([], []), do: Client.fetch!()
  defp busiest([], [{_, executable} | _]), do: executable.client

  defp busiest(kernels, _programs) do
    kernels
    |> Enum.group_by(& &1.client, & &1.time)
    |> Enum.max_by(&Enum.sum(elem(&1, 1)))
    |> elem(0)
  end
end
