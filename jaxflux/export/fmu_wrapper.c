/* The FMI 2.0 interface round a network. It declares the few types that it needs from the standard, so it
   compiles by itself. Value references number the inputs from 0, and then the outputs. */
#include <stdlib.h>
#include <string.h>

#define JOIN_AS_WRITTEN(a, b) a##b
#define JOIN(a, b) JOIN_AS_WRITTEN(a, b)

/* A shared library has the plain names. Code that is linked into a simulator has the model's prefix. */
#if defined(FMU_SHARED_LIBRARY) || defined(FMI2_OVERRIDE_FUNCTION_PREFIX)
#define NAMED(function) function
#else
#define NAMED(function) JOIN(FMU_PREFIX, function)
#endif

#ifdef _WIN32
#define API __declspec(dllexport)
#else
#define API __attribute__((visibility("default")))
#endif

typedef enum { OK, WARNING, DISCARD, ERROR } Status;
typedef struct {
    void (*log)(void *environment, const char *instance, Status, const char *category, const char *message, ...);
    void *(*allocate)(size_t, size_t);
    void (*release)(void *);
    void (*step_finished)(void *, Status);
    void *environment;
} Callbacks;
typedef struct {
    int new_states_needed, terminate, nominals_changed, states_changed, next_time_defined;
    double next_time;
} EventInfo;

typedef struct {
    FMU_REAL x[FMU_INPUTS], y[FMU_OUTPUTS], state[FMU_STATES + 1];
    int stale, stepped;
} Values;
typedef struct {
    Values values;
    Callbacks callbacks;
    char name[64];
} Instance;

static Status fail(Instance *c, const char *message)
{
    if (c->callbacks.log) c->callbacks.log(c->callbacks.environment, c->name, ERROR, "logStatusError", message);
    return ERROR;
}

#if FMU_STATES
/* Only a step moves the state. Before the first, the outputs show what it would give. */
static void start(Values *v) { FMU_RESET(v->state); }
static void advance(Values *v) { FMU_STEP(v->state, v->x, v->y); v->stepped = 1; }
static void refresh(Values *v) { if (!v->stepped) { FMU_STEP(v->state, v->x, v->y); start(v); } }
#else
static void start(Values *v) { (void)v; }
static void advance(Values *v) { (void)v; }
static void refresh(Values *v) { FMU_COMPUTE(v->x, v->y); }
#endif

API const char *NAMED(fmi2GetTypesPlatform)(void) { return "default"; }
API const char *NAMED(fmi2GetVersion)(void) { return "2.0"; }

API Status NAMED(fmi2Reset)(Instance *c)
{
    memset(&c->values, 0, sizeof c->values);
    c->values.stale = 1;
    start(&c->values);
    return OK;
}

API Instance *NAMED(fmi2Instantiate)(const char *name, int type, const char *guid, const char *resources,
                                     const Callbacks *callbacks, int visible, int logging)
{
    Instance *c = calloc(1, sizeof *c);
    (void)type, (void)resources, (void)visible, (void)logging;
    if (!c) return NULL;
    if (callbacks) c->callbacks = *callbacks;
    if (name) strncpy(c->name, name, sizeof c->name - 1);
    if (!guid || strcmp(guid, FMU_GUID)) {
        fail(c, "modelDescription.xml belongs to another model");
        free(c);
        return NULL;
    }
    NAMED(fmi2Reset)(c);
    return c;
}

API void NAMED(fmi2FreeInstance)(Instance *c) { free(c); }

API Status NAMED(fmi2SetReal)(Instance *c, const unsigned *references, size_t count, const double *values)
{
    for (size_t i = 0; i < count; i++) {
        if (references[i] >= FMU_INPUTS) return fail(c, "only an input can be set");
        c->values.x[references[i]] = (FMU_REAL)values[i];
        c->values.stale = 1;
    }
    return OK;
}

API Status NAMED(fmi2GetReal)(Instance *c, const unsigned *references, size_t count, double *values)
{
    Values *v = &c->values;
    if (v->stale) refresh(v);
    v->stale = 0;
    for (size_t i = 0; i < count; i++) {
        if (references[i] >= FMU_INPUTS + FMU_OUTPUTS) return fail(c, "no variable has this value reference");
        values[i] = references[i] < FMU_INPUTS ? v->x[references[i]] : v->y[references[i] - FMU_INPUTS];
    }
    return OK;
}

API Status NAMED(fmi2DoStep)(Instance *c, double time, double size, int final)
{
    (void)time, (void)final;
    if (size > 0) advance(&c->values);
    return OK;
}

API Status NAMED(fmi2GetFMUstate)(Instance *c, Values **saved)
{
    if (!*saved && !(*saved = malloc(sizeof **saved))) return fail(c, "out of memory");
    **saved = c->values;
    return OK;
}

API Status NAMED(fmi2SetFMUstate)(Instance *c, const Values *saved)
{
    c->values = *saved;
    return OK;
}

API Status NAMED(fmi2FreeFMUstate)(Instance *c, Values **saved)
{
    (void)c;
    free(*saved);
    *saved = NULL;
    return OK;
}

API Status NAMED(fmi2NewDiscreteStates)(Instance *c, EventInfo *events)
{
    (void)c;
    memset(events, 0, sizeof *events);
    return OK;
}

API Status NAMED(fmi2CompletedIntegratorStep)(Instance *c, int final, int *event, int *terminate)
{
    (void)c, (void)final;
    *event = *terminate = 0;
    return OK;
}

/* The standard requires the rest, though a network has nothing to do in them. */
#ifdef __GNUC__
#pragma GCC diagnostic ignored "-Wunused-parameter"
#endif
#define IDLE(function, ...) API Status NAMED(function)(__VA_ARGS__) { return OK; }
#define UNSUPPORTED(function, ...) \
    API Status NAMED(function)(Instance *c, __VA_ARGS__) { return fail(c, #function " is not supported"); }
#define NO_VARIABLES(function) \
    API Status NAMED(function)(Instance *c, const unsigned *references, size_t count, const void *values) \
    { return count ? fail(c, "all variables are real") : OK; }
#define NO_STATUS(function) API Status NAMED(function)(Instance *c, int kind, void *value) { return DISCARD; }

IDLE(fmi2SetDebugLogging, Instance *c, int on, size_t count, const char *const *categories)
IDLE(fmi2SetupExperiment, Instance *c, int has_tolerance, double tolerance, double from, int stops, double to)
IDLE(fmi2EnterInitializationMode, Instance *c)
IDLE(fmi2ExitInitializationMode, Instance *c)
IDLE(fmi2Terminate, Instance *c)
IDLE(fmi2CancelStep, Instance *c)
IDLE(fmi2EnterEventMode, Instance *c)
IDLE(fmi2EnterContinuousTimeMode, Instance *c)
IDLE(fmi2SetTime, Instance *c, double time)
IDLE(fmi2SetContinuousStates, Instance *c, const double *values, size_t count)
IDLE(fmi2GetContinuousStates, Instance *c, double *values, size_t count)
IDLE(fmi2GetNominalsOfContinuousStates, Instance *c, double *values, size_t count)
IDLE(fmi2GetDerivatives, Instance *c, double *values, size_t count)
IDLE(fmi2GetEventIndicators, Instance *c, double *values, size_t count)
NO_VARIABLES(fmi2GetInteger)
NO_VARIABLES(fmi2SetInteger)
NO_VARIABLES(fmi2GetBoolean)
NO_VARIABLES(fmi2SetBoolean)
NO_VARIABLES(fmi2GetString)
NO_VARIABLES(fmi2SetString)
NO_STATUS(fmi2GetStatus)
NO_STATUS(fmi2GetRealStatus)
NO_STATUS(fmi2GetIntegerStatus)
NO_STATUS(fmi2GetBooleanStatus)
NO_STATUS(fmi2GetStringStatus)
UNSUPPORTED(fmi2SerializedFMUstateSize, void *saved, size_t *size)
UNSUPPORTED(fmi2SerializeFMUstate, void *saved, char *bytes, size_t size)
UNSUPPORTED(fmi2DeSerializeFMUstate, const char *bytes, size_t size, void **saved)
UNSUPPORTED(fmi2SetRealInputDerivatives, const unsigned *references, size_t count, const int *orders, const double *values)
UNSUPPORTED(fmi2GetRealOutputDerivatives, const unsigned *references, size_t count, const int *orders, double *values)
UNSUPPORTED(fmi2GetDirectionalDerivative, const unsigned *outputs, size_t output_count, const unsigned *inputs,
            size_t input_count, const double *direction, double *result)
