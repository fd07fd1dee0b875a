/* Syncline's routines in C. Build one with: cc -O2 -shared -fPIC -o name.so name.c
 *
 * All strings are UTF-8 and end in a zero byte. Those that a routine is given last until its function returns.
 */
#ifndef SYNCLINE_ROUTINE_H
#define SYNCLINE_ROUTINE_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

enum hds_op { HDS_INSERT = 1, HDS_UPDATE, HDS_DELETE, HDS_TRUNCATE, HDS_COMMIT, HDS_COPY };

enum hds_result {
    HDS_FAIL = -1, /* stops the import group, with context->message */
    HDS_PASS = 0,  /* keeps the change, followed by those that were emitted */
    HDS_DROP = 1   /* keeps only those that were emitted */
};

typedef struct {
    const char *name;
    const char *value; /* as PostgreSQL prints it, or NULL for SQL's null */
} hds_column;

typedef struct {
    const hds_column *columns; /* NULL if the change has no such row */
    size_t count;
} hds_row;

typedef struct {
    int op;               /* an hds_op */
    const char *position; /* where its transaction commits in the source's log */
    const char *schema;   /* on the target; NULL in an emitted change means that of the change being edited */
    const char *table;
    hds_row old_row;      /* the key: for a delete, and for an update that changes it */
    hds_row new_row;      /* lacks the large values that an update left alone */
} hds_change;

typedef struct hds_context {
    int version; /* 1 */
    const char *link;
    void *state;         /* the routine's own */
    const char *message; /* set it before returning HDS_FAIL; it must outlast the return */
    /* Adds an insert, an update or a delete, from within hds_uedit. It copies all that it is given. */
    void (*emit)(struct hds_context *context, const hds_change *change);
} hds_context;

int hds_ubegin(hds_context *context);
int hds_uedit(hds_context *context, const hds_change *change);
int hds_uend(hds_context *context);

#ifdef __cplusplus
}
#endif

#endif
