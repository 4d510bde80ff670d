/* The commands, one file each. A command gets the arguments that follow its name and returns the
 * program's exit status. */
#ifndef KEEL_CLI_COMMANDS_H
#define KEEL_CLI_COMMANDS_H

int command_batch(int argc, char **argv);
int command_bench(int argc, char **argv);
int command_bench_url(int argc, char **argv);
int command_diff(int argc, char **argv);
int command_doctor(int argc, char **argv);
int command_gate(int argc, char **argv);
int command_inspect(int argc, char **argv);
int command_probe(int argc, char **argv);
int command_probe_url(int argc, char **argv);
int command_pull(int argc, char **argv);
int command_run(int argc, char **argv);
int command_serve(int argc, char **argv);
int command_tokenize(int argc, char **argv);
int command_trace(int argc, char **argv);

#endif
