/*
 * link.c
 *		A move's connections to other servers, which outlast its transactions.
 *
 * dblink makes them from a server's name, so no password passes through here.  Answers
 * are polled for, because before PostgreSQL 17 a wait inside dblink cannot be cancelled.
 *
 * An error closes every link.  Each server then rolls back, and lets go of its locks.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "common/query.h"
#include "transfer.h"

PG_FUNCTION_INFO_V1(prefixroute_on_server);

#define SHORTEST_POLL_US 50
#define LONGEST_POLL_US 10000

/*
 * The move's session must not be ended for being idle, and must end soon after the move
 * does.  No server can see a deadlock that passes through another, so lock waits end too.
 */
#define SESSION_SETTINGS                                                                 \
	"SELECT pg_catalog.count(pg_catalog.set_config(name, value, false)) FROM (VALUES "   \
	"('search_path', 'pg_catalog, pg_temp'), ('standard_conforming_strings', 'on'), "    \
	"('quote_all_identifiers', 'off'), ('client_min_messages', 'warning'), "             \
	"('default_transaction_isolation', 'read committed'), ('jit', 'off'), "              \
	"('plan_cache_mode', 'force_generic_plan'), "                                        \
	"('synchronous_commit', 'on'), ('lock_timeout', '30s'), "                            \
	"('statement_timeout', '0'), ('transaction_timeout', '0'), "                         \
	"('idle_session_timeout', '0'), ('idle_in_transaction_session_timeout', '0'), "      \
	"('client_connection_check_interval', '1s')) wanted (name, value) "                  \
	"WHERE pg_catalog.current_setting(name, true) IS NOT NULL"

typedef struct Link
{
	NameData server;
	NameData name; /* dblink's */
	bool is_in_transaction;
	bool owes_answer;
	bool has_failed; /* an error has left the end of an answer unread */
} Link;

static List *links;
static char *dblink;		/* its schema, quoted */
static FmgrInfo disconnect; /* looked up early, for use during an abort */
static bool are_kept;
static int longest_wait_ms;

static void
close_links(void)
{
	are_kept = false;
	longest_wait_ms = 0;
	while (links != NIL)
	{
		Link *link = llast(links);

		links = list_delete_last(links);
		(void) FunctionCall1(&disconnect, CStringGetTextDatum(NameStr(link->name)));
		pfree(link);
	}
}

static void
on_transaction_end(XactEvent event, void *unused)
{
	if (event == XACT_EVENT_ABORT || (event == XACT_EVENT_PRE_COMMIT && !are_kept))
		close_links();
}

static void
find_dblink(void)
{
	List *found = query_rows(
		"SELECT s, pg_catalog.format('%s.dblink_disconnect(pg_catalog.text)', s)"
		"::pg_catalog.regprocedure::pg_catalog.oid FROM pg_catalog.pg_extension, "
		"CAST(extnamespace AS pg_catalog.regnamespace) s "
		"WHERE extname OPERATOR(pg_catalog.=) 'dblink'",
		NULL);

	if (found == NIL)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("extension \"dblink\" is not installed"),
				errhint("Run CREATE EXTENSION dblink in this database."));
	if (dblink == NULL)
		RegisterXactCallback(on_transaction_end, NULL);
	dblink = MemoryContextStrdup(TopMemoryContext, ((char **) linitial(found))[0]);
	fmgr_info_cxt(atooid(((char **) linitial(found))[1]), &disconnect, TopMemoryContext);
}

static char *
call_dblink(const char *call, const Link *link, const char *argument)
{
	return query_value(psprintf("SELECT * FROM %s.%s", dblink, call), NameStr(link->name),
					   argument, NULL);
}

static void
await_answer(const Link *link)
{
	TimestampTz started = GetCurrentTimestamp();

	while (call_dblink("dblink_is_busy($1)", link, NULL)[0] == '1')
	{
		int64 waited = GetCurrentTimestamp() - started;

		if (longest_wait_ms > 0 && waited > longest_wait_ms * INT64CONST(1000))
			ereport(
				ERROR, errcode(ERRCODE_CONNECTION_FAILURE),
				errmsg("server \"%s\" did not answer in time", NameStr(link->server)));
		pg_usleep(Max(SHORTEST_POLL_US, Min(waited / 8, LONGEST_POLL_US)));
		CHECK_FOR_INTERRUPTS();
	}
}

static void
name_server(void *link)
{
	errcontext("server \"%s\"", NameStr(((Link *) link)->server));
}

static char *
read_answer(Link *link)
{
	const char *fetch = "dblink_get_result($1) r (result pg_catalog.text)";
	ErrorContextCallback context = {error_context_stack, name_server, link};
	char *result;

	error_context_stack = &context;
	link->owes_answer = false;
	link->has_failed = true;
	await_answer(link);
	result = call_dblink(fetch, link, NULL);

	/* A statement outside a transaction block can still fail as it commits. */
	await_answer(link);
	(void) call_dblink(fetch, link, NULL);
	link->has_failed = false;
	error_context_stack = context.previous;
	return result;
}

/* Raises the error, if any, of a command that was not waited for. */
static void
finish_command(Link *link)
{
	if (link->owes_answer)
		(void) read_answer(link);
	else if (link->has_failed)
		(void) call_dblink("dblink_get_result($1, false) r (result pg_catalog.text)",
						   link, NULL);
	link->has_failed = false;
}

/* A command is one statement that returns one value, or none but its tag. */
static void
send_command(Link *link, const char *command)
{
	finish_command(link);
	if (call_dblink("dblink_send_query($1, $2)", link, command)[0] != '1')
		ereport(ERROR, errcode(ERRCODE_CONNECTION_FAILURE),
				errmsg("the connection to server \"%s\" is lost", NameStr(link->server)));
	link->owes_answer = true;
}

static Link *
link_to(const char *server)
{
	Link new = {0};
	ErrorContextCallback context = {error_context_stack, name_server, &new};
	MemoryContext caller;
	ListCell *cell;

	foreach(cell, links)
	{
		if (namestrcmp(&((Link *) lfirst(cell))->server, server) == 0)
			return lfirst(cell);
	}
	if (links == NIL)
		find_dblink();

	/* dblink would take any other text for a connection string. */
	(void) query_value("SELECT prefixroute._check_servers(ARRAY[$1])", server, NULL);
	namestrcpy(&new.server, server);
	namestrcpy(&new.name, psprintf("prefixroute move %d", list_length(links) + 1));
	error_context_stack = &context;
	(void) call_dblink("dblink_connect($1, $2)", &new, server);
	error_context_stack = context.previous;
	caller = MemoryContextSwitchTo(TopMemoryContext);
	links = lappend(links, memcpy(palloc(sizeof(Link)), &new, sizeof(Link)));
	MemoryContextSwitchTo(caller);
	send_command(llast(links), SESSION_SETTINGS);
	(void) read_answer(llast(links));
	return llast(links);
}

/*
 * Does not wait for another server, whose error would be raised by the next command.
 *
 * The first $1 in the command stands for "argument", unless that is NULL.  A long text
 * goes there, so that the context of an error does not quote it.
 */
void
link_post(const char *server, const char *command, const char *argument)
{
	const char *parameter = argument ? strstr(command, "$1") : NULL;

	if (server == NULL)
		(void) query_value(command, argument, NULL);
	else if (parameter == NULL)
		send_command(link_to(server), command);
	else
		send_command(link_to(server),
					 psprintf("%.*s%s%s", (int) (parameter - command), command,
							  quote_literal_cstr(argument), parameter + strlen("$1")));
}

/* Returns the command's value.  On another server it commits, unless link_begin() ran. */
char *
link_run(const char *server, const char *command, const char *argument)
{
	if (server == NULL)
		return query_value(command, argument, NULL);
	link_post(server, command, argument);
	return read_answer(link_to(server));
}

/*
 * Has the servers run a command at the same time, once all have succeeded with what was
 * posted to them.  Returns false if one of them does.
 */
bool
links_run_together(List *servers, const char *command)
{
	bool all_true = true;
	ListCell *cell;

	foreach(cell, servers)
		finish_command(link_to(lfirst(cell)));
	foreach(cell, servers)
		send_command(link_to(lfirst(cell)), command);
	foreach(cell, servers)
		all_true &= strcmp(read_answer(link_to(lfirst(cell))), "f") != 0;
	return all_true;
}

/* Starts a transaction, unless one is open. */
void
link_begin(const char *server)
{
	if (server == NULL || link_to(server)->is_in_transaction)
		return;
	(void) link_run(server, "BEGIN", NULL);
	link_to(server)->is_in_transaction = true;
}

void
links_run_in_transactions(const char *command)
{
	List *servers = NIL;
	ListCell *cell;

	foreach(cell, links)
	{
		if (((Link *) lfirst(cell))->is_in_transaction)
			servers = lappend(servers, NameStr(((Link *) lfirst(cell))->server));
	}
	(void) links_run_together(servers, command);
}

void
links_commit(void)
{
	ListCell *cell;

	links_run_in_transactions("COMMIT");
	foreach(cell, links)
		((Link *) lfirst(cell))->is_in_transaction = false;
}

/* Links that are not kept close when this database's transaction ends. */
void
links_keep(bool keeps)
{
	if (links == NIL)
		find_dblink();
	are_kept = keeps;
}

/* For the time that the application waits for us.  0 lifts the limit. */
void
links_limit_waits(int milliseconds)
{
	longest_wait_ms = milliseconds;
}

static char *
text_or_null(FunctionCallInfo fcinfo, int n)
{
	return PG_ARGISNULL(n) ? NULL : text_to_cstring(PG_GETARG_TEXT_PP(n));
}

/* _on_server(server text, command text, argument text) returns text */
Datum
prefixroute_on_server(PG_FUNCTION_ARGS)
{
	char *result;

	if (PG_ARGISNULL(1))
		PG_RETURN_NULL();
	result = link_run(text_or_null(fcinfo, 0), text_or_null(fcinfo, 1),
					  text_or_null(fcinfo, 2));
	if (result == NULL)
		PG_RETURN_NULL();
	PG_RETURN_TEXT_P(cstring_to_text(result));
}
