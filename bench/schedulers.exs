# Heavy work on the default client, under the VM's monitor for anything that keeps a normal scheduler
# for 2 ms. The monitor measures wall time, which a busy machine inflates, so the longest turn is also
# traced in processor time. A scenario fails if both say 2 ms in each of its tries.
#
# Destructors belong to no process and escape both. They are part of a scheduler's "aux" time, which
# is shown as a total.
#
#     scripts/mix run bench/schedulers.exs
defmodule Schedulers do
  @moduledoc false

  @limit_ms 2
  @tries 3

  @doc "Watches the function that `prepare` returns, and says whether it kept within the limit."
  def watch(name, prepare, tries \\ @tries) do
    {events, turn, aux} = try_once(prepare)
    clean? = events == [] or turn < @limit_ms

    if clean? or tries == 1 do
      columns = [name, length(events), turn, aux, if(clean?, do: "", else: "too long")]
      IO.puts(:io_lib.format("~-48s ~14b ~12.2f ms ~8.2f ms  ~s", columns))
      clean?
    else
      watch(name, prepare, tries - 1)
    end
  end

  defp try_once(prepare) do
    watcher = self()

    {_, ref} =
      spawn_monitor(fn ->
        work = prepare.()
        :erlang.garbage_collect()
        :erlang.system_flag(:microstate_accounting, :reset)
        flags = [:running, :exiting, :scheduler_id, :timestamp, :cpu_timestamp, tracer: watcher]
        :erlang.trace(:all, true, flags)
        :erlang.yield()
        :erlang.system_monitor(watcher, long_schedule: @limit_ms)
        :erlang.yield()
        work.()
      end)

    receive do
      {:DOWN, ^ref, _, _, reason} -> :normal = reason
    end

    # What the process held is freed after it has gone.
    Process.sleep(100)
    :erlang.system_monitor(:undefined)
    :erlang.trace(:all, false, [:all])
    aux = aux_ms()
    {events(), longest_turn(%{}, 0) / 1000, aux}
  end

  defp events do
    receive do
      {:monitor, pid, :long_schedule, _} -> [pid | events()]
    after
      0 -> []
    end
  end

  # Each scheduler has its own clock. The dirty ones have the id 0.
  defp longest_turn(starts, longest) do
    receive do
      {:trace_ts, pid, event, _, id, time} when event in [:in, :in_exiting] ->
        longest_turn(Map.put(starts, pid, {id, time}), longest)

      {:trace_ts, pid, _out, _, id, time} ->
        case Map.pop(starts, pid) do
          {{^id, start}, starts} when id > 0 and pid != self() ->
            longest_turn(starts, max(longest, :timer.now_diff(time, start)))

          {_, starts} ->
            longest_turn(starts, longest)
        end
    after
      10 -> longest
    end
  end

  defp aux_ms do
    all = :erlang.statistics(:microstate_accounting)
    ticks = Enum.sum(for %{type: :scheduler, counters: counters} <- all, do: counters.aux)
    :erlang.convert_time_unit(ticks, :perf_counter, :microsecond) / 1000
  end
end

alias Rexla.{Buffer, Client, Executable}
:erlang.system_flag(:microstate_accounting, true)
client = Client.fetch!()

IO.puts(
  client.description <>
    "\n" <> String.duplicate(" ", 49) <> "long schedules    longest turn         aux"
)

# The simulator interprets each element, and compiles for real time too.
scale = if System.get_env("REXLA_SIM_PROFILE"), do: 64, else: 1
bytes = div(512 * 1024 * 1024, scale)
large = fn -> :binary.copy(:binary.copy(<<1>>, 1024), div(bytes, 1024)) end
upload = &Buffer.from_binary(&1, {:u, 8}, {byte_size(&1)})
unary = &"graph main(%x: u8[#{&1}]) {\n%y = add %x, %x\nreturn %y\n}"
parameter = {:parameter, [], [], {{:u, 8}, {16}}}

# The watched process keeps no large term or binary on its heap, since freeing those is the VM's work.
keep = fn key, make ->
  :persistent_term.put(key, make.())
  :persistent_term.get(key)
end

data = keep.(:data, large)

chain =
  keep.(:chain, fn ->
    count = div(100_000, scale)
    [{[parameter | for(n <- 0..(count - 1), do: {:cumulative, [n], [op: :sum], nil})], [count]}]
  end)

junk = keep.(:junk, fn -> Enum.to_list(1..2_000_000) end)
count = div(20_000, scale)
wide = keep.(:wide, fn -> [{List.duplicate(parameter, count), [0]}] end)

forever = """
graph test(%x: u8[#{div(bytes, 64)}]) {
  %go = any %x
  return %go
}
graph body(%x: u8[#{div(bytes, 64)}]) {
  %y = reverse %x
  return %y
}
graph main(%x: u8[#{div(bytes, 64)}]) {
  %loop = while %x test=@test body=@body
  %y = result %loop index=0
  return %y
}
"""

scenarios = [
  {"small runs",
   fn ->
     {executable, x} = {Executable.compile(unary.(16)), upload.(<<1::128>>)}
     fn -> Enum.each(1..div(5000, scale), fn _ -> Executable.run(executable, [x]) end) end
   end},
  {"the longest run that a normal scheduler takes",
   fn ->
     text = "graph main(%x: f64[5000]) {\n%y = tan %x\nreturn %y\n}"
     {executable, x} = {Executable.compile(text), :binary.copy(<<1.0e300::float-little>>, 5000)}
     fn -> Enum.each(1..10, fn _ -> Executable.run(executable, [x]) end) end
   end},
  {"runs that proved short, and then need new pages",
   fn ->
     x = upload.(binary_part(data, 0, div(bytes, 64)))
     executable = Executable.compile(unary.(div(bytes, 64)))
     run = fn _ -> Executable.run(executable, [x]) end

     fn ->
       Enum.each(1..div(128, scale), run)
       Enum.map(1..div(64, scale), run)
     end
   end},
  {"the longest run that a normal scheduler queues",
   fn ->
     scan = fn n -> "%x#{n + 1} = cumulative %x#{n} op=sum\n" end
     text = "graph main(%x0: u32[8]) {\n#{Enum.map_join(0..299, scan)}return %x300\n}"
     {executable, x} = {Executable.compile(text), <<1::256>>}
     fn -> Enum.each(1..20, fn _ -> Executable.run(executable, [x]) end) end
   end},
  {"upload, read and deallocate a large buffer",
   fn -> fn -> data |> upload.() |> tap(&Buffer.to_binary/1) |> Buffer.deallocate() end end},
  {"a large run, whose buffers are left to die",
   fn -> fn -> Executable.run(Executable.compile(unary.(bytes)), [data]) end end},
  {"packed integers",
   fn ->
     part = binary_part(data, 0, div(bytes, 16))
     fn -> part |> Buffer.from_binary({:u, 4}, {div(bytes, 8)}) |> Buffer.to_binary() end
   end},
  {"compile, run and drop a large graph",
   fn -> fn -> Executable.run(Executable.compile(chain, cache: false), [<<1::128>>]) end end},
  {"compile and drop a large constant",
   fn ->
     constant =
       {:const, [], [value: binary_part(data, 0, div(bytes, 4))], {{:u, 8}, {div(bytes, 4)}}}

     fn -> Executable.compile([{[constant], [0]}], cache: false) end
   end},
  {"a run with very many arguments",
   fn ->
     {executable, x} = {Executable.compile(wide), upload.(<<1::128>>)}
     sources = keep.({:sources, make_ref()}, fn -> List.duplicate(x.ref, count) end)
     fn -> Rexla.Run.run(executable, sources, nil) end
   end},
  {"refuse a large term",
   fn -> fn -> {:error, _} = Rexla.Native.buffer_place(client.ref, junk, {{:u, 8}, {1}}) end end},
  {"kill an endless loop",
   fn ->
     {executable, x} = {Executable.compile(forever), binary_part(data, 0, div(bytes, 64))}

     fn ->
       pid = spawn(fn -> Executable.run(executable, [x]) end)
       Process.sleep(200)
       Process.exit(pid, :kill)
     end
   end},
  {"give idle regions back",
   fn ->
     Buffer.deallocate(upload.(data))
     fn -> Process.sleep(2500) end
   end}
]

verdicts = for {name, prepare} <- scenarios, do: Schedulers.watch(name, prepare)
control = fn -> fn -> tuple_size(List.to_tuple(junk)) end end
caught? = not Schedulers.watch("control: a BIF that does not yield", control, 1)
if not (Enum.all?(verdicts) and caught?), do: System.halt(1)
